"""--where selects the same rows from CSV and JSON as from typed Parquet, or is refused."""

import csv
import datetime
import json
import random

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from popbias_spark.config.log_settings import LogSettings
from popbias_spark.errors import SettingsError
from popbias_spark.readers import filters
from popbias_spark.readers.attribute_tables import LogRows
from popbias_spark.readers.condition_parser import Usage, parse_condition
from popbias_spark.readers.condition_types import SourceColumn, ValueType, assign_types
from popbias_spark.readers.interaction_log import open_log
from tests.support.event_rows import assert_read_fails, read_user_ids
from tests.support.spark_helpers import write_log_file


def generate_events(generator, row_count=40):
    def generate_values(*choices):
        return [generator.choice([*choices, None]) for _ in range(row_count)]

    start = datetime.datetime(2026, 1, 4, tzinfo=datetime.UTC)
    return {
        "user": list(range(row_count)),
        "item": [1] * row_count,
        "ts": [start + datetime.timedelta(minutes=generator.randrange(4000)) for _ in range(row_count)],
        "shipped": generate_values(*(datetime.date(2026, 1, day) for day in (3, 5, 14))),
        "qty": generate_values(-2, 0, 9, 10, 100),
        "cap": generate_values(3, 9, 25),
        "price": generate_values(1e-20, 0.0, 4.5, 9.0, 10.0, 1e25),
        "big": generate_values(2**53, 2**53 + 1, 7),
        "bot": generate_values(True, False),
        "code": generate_values("007", "7", "10", "a"),
    }


def generate_condition(generator, depth):
    if depth:
        template = generator.choice(["({} AND {})", "({} OR {})", "NOT ({} AND {})", "if({}, {}, bot)"])
        return template.format(generate_condition(generator, depth - 1), generate_condition(generator, depth - 1))

    def generate_number():
        template = generator.choice(
            ["{}", "({})", "coalesce({}, 0)", "greatest({}, {})", "abs({})", "{} + {}", "{} * 2", "if(bot, {}, {})"]
        )
        return template.format(*generator.choices(["qty", "cap", "price"], k=2))

    operand_pairs = [
        (generate_number(), generate_number()),
        (generate_number(), generator.choice(["0", "9", "4.5", "-1"])),
        (generator.choice(["cast(cap AS int)", "qty % 4", "length(code)", "hour(ts)"]), generator.choice("139")),
        ("big", str(2**53 + 1)),
        ("bot", generator.choice(["true", "'true'", "'false'"])),
        ("code", generator.choice(["'7'", "'007'", "'a'"])),
        (
            generator.choice(["ts", "shipped", "to_date(ts)", "ts + INTERVAL 1 DAY"]),
            generator.choice(["'2026-01-05'", "DATE '2026-01-05'", "'2026-01-05 12:30:00'", "shipped"]),
        ),
    ]
    comparisons = [
        f"{left} {generator.choice(['=', '!=', '<', '>=', '<=>'])} {right}" for left, right in operand_pairs * 2
    ]
    others = [
        "bot",
        "price IS NULL",
        "code IS NOT NULL",
        "qty BETWEEN cap AND price",
        "qty IN (9, cap)",
        "qty LIKE '1%'",
    ]
    return generator.choice(comparisons + others)


def write_all_formats(directory, events, generator):
    """Write `events` as Parquet, as JSON with Unix milliseconds, and as CSV with mixed spellings."""
    pq.write_table(pa.table(events), directory / "log.parquet")
    rows = [dict(zip(events, values, strict=True)) for values in zip(*events.values(), strict=True)]
    lines = (json.dumps(row | {"ts": int(row["ts"].timestamp() * 1000)}, default=str) for row in rows)
    (directory / "log.json").write_text("\n".join(lines))

    def format_value(value):
        if value is None:
            return generator.choice(["", "NULL", r"\N"])
        if isinstance(value, float):
            return generator.choice([repr(value), f"{value:g}"])
        return value.isoformat() if isinstance(value, datetime.date) else value

    with (directory / "log.csv").open("w", newline="") as file:
        csv.writer(file).writerows([list(events), *(map(format_value, row.values()) for row in rows)])


@pytest.mark.parametrize("seed", [1])
def test_generated_conditions_select_the_same_rows_from_text_as_from_parquet(any_spark, tmp_path, seed):
    generator = random.Random(seed)
    write_all_formats(tmp_path, generate_events(generator), generator)
    conditions = [generate_condition(generator, depth=index % 2) for index in range(8)]
    settings = LogSettings(timezone="America/New_York", where="true")
    logs = [open_log(any_spark, tmp_path / name, settings) for name in ("log.csv", "log.json")]
    # The reference is Spark alone, on the typed file.
    typed_frame = logs[0].frame.sparkSession.read.parquet(str(tmp_path / "log.parquet"))
    rows = typed_frame.selectExpr("user", *conditions).collect()
    for log in logs:
        for index, condition in enumerate(conditions, 1):
            options = settings.model_copy(update={"where": condition})
            frame = filters.apply_where_filter(
                LogRows(log.frame, log.source, log.user, log.item, log.time), options
            ).frame
            users = {int(user) for (user,) in frame.select("user").collect()}
            assert users == {row[0] for row in rows if row[index]}, (log.source.name, condition)


@pytest.mark.parametrize(
    ("times", "options"),
    [
        (["1767605400.25", "1767605400.75", "1767645000"], {}),
        (["13/01/2025", "5/1/2026 12:31 PM", "05/01/2026 20:30"], {"timezone": "Asia/Riyadh"}),
        (["2026-01-05T10:30:00+01:00", "2026-01-05T09:30:01Z", "2026/01/05 20:30"], {}),
        (["202601050930", "202601050931", "202601052030"], {"time_format": "yyyyMMddHHmm"}),
    ],
    ids=["unix", "day first", "offsets", "format"],
)
def test_time_column_is_compared_as_an_instant(any_spark, tmp_path, times, options):
    text = "user,item,ts\n" + "".join(f"{user},1,{time}\n" for user, time in enumerate(times))
    where = "ts BETWEEN '2026-01-05 09:30:00.5Z' AND '2026-01-05 15:00:00'"
    assert read_user_ids(any_spark, write_log_file(tmp_path, text), where=where, **options) == {"1"}


@pytest.mark.parametrize("times", [[946_684_800, 1_767_605_400], [datetime.datetime(2026, 1, 5, h) for h in (3, 5)]])
def test_parquet_time_column_is_compared_as_an_instant(any_spark, tmp_path, times):
    pq.write_table(pa.table({"user": [0, 1], "item": [1, 1], "ts": times}), tmp_path / "log.parquet")
    options = {"where": "ts > '2026-01-05T09:00:00Z'", "timezone": "America/New_York"}
    assert read_user_ids(any_spark, tmp_path, **options) == {"1"}


AMBIGUOUS_CSV = "user_id,item,version,country,size\n1,1,1.1,US,1\n2,1,1.10,NA,2\n3,1,1.2,GB,2.5\n4,1,1.2,GB,XL\n"


@pytest.mark.parametrize(
    ("where", "fragment", "remedy", "expected_users"),
    [
        ("version = '1.1'", "cast(`version` AS string)", {"where": "cast(`version` AS string) = '1.1'"}, "1"),
        ("country != 'US'", "--missing", {"where": "country != 'US'", "missing": "NA"}, "34"),
        ("country != 'GB'", "cast(`country` AS string)", {"where": "cast(`country` AS string) != 'GB'"}, "12"),
        ("size * 2 > 3", "try_cast(`size` AS double)", {"where": "try_cast(`size` AS double) * 2 > 3"}, "23"),
        ("user != 'u1'", "'user' in --where is not a column", {"where": "user_id != '1' AND country = 'NA'"}, "2"),
    ],
)
def test_refusal_names_a_remedy_that_works(any_spark, tmp_path, monkeypatch, where, fragment, remedy, expected_users):
    monkeypatch.setattr(filters, "_SAMPLE_SIZE", 2)
    file = write_log_file(tmp_path, AMBIGUOUS_CSV)
    assert "u1" not in assert_read_fails(any_spark, file, fragment, where=where)
    assert read_user_ids(any_spark, file, **remedy) == set(expected_users)


def test_nested_json_values_are_typed(any_spark, tmp_path):
    text = '{"user":1,"item":1,"a":{"n":9},"xs":[9,10.5]}\n{"user":2,"item":1,"a":{"n":11},"xs":[9,10.5]}'
    file = write_log_file(tmp_path, text, "log.json")
    assert read_user_ids(any_spark, file, where="a.n < array_max(xs) AND xs[0] < xs[1]") == {"1"}
    assert_read_fails(any_spark, file, "Cast them", where="exists(xs, x -> x > a.n)")


def test_typed_partition_filter_skips_other_partitions(spark, tmp_path):
    for day, hour in [(1, 10), (2, 9), (2, 10)]:
        file = write_log_file(tmp_path, f"user,item,kind\n{day}{hour},1,a\n", f"dt=2026-01-0{day}/hour={hour}/log.csv")
    log = open_log(spark, tmp_path, LogSettings(where="dt > '2026-01-01' AND hour > 9 AND kind != 'b'"))
    for other_file in set(tmp_path.rglob("*.csv")) - {file}:
        other_file.unlink()  # reading it would now fail
    assert [row.user for row in log.frame.collect()] == ["210"]


@pytest.mark.parametrize("file_format", ["csv", "json"])
def test_filter_on_a_wide_log_has_no_guard_per_column(spark, tmp_path, file_format):
    unused_values = {f"x{index}": "a" for index in range(150)}
    rows = [{"user": user, **unused_values, "item": 1, "country": name} for user, name in enumerate(["US", "GB"])]
    csv_lines = [",".join(map(str, values)) for values in (rows[0], *(row.values() for row in rows))]
    lines = csv_lines if file_format == "csv" else map(json.dumps, rows)
    file = write_log_file(tmp_path, "\n".join(lines), f"log.{file_format}")
    frame = open_log(spark, file, LogSettings(where="country = 'US'")).frame
    assert "x120" not in frame.columns
    assert frame._jdf.queryExecution().analyzed().toString().count("raise_error") < 20
    assert [row.user for row in frame.select("user").collect()] == ["0"]
    assert open_log(spark, file, LogSettings(), slice_by="122").slice_field.name == "x120"


@pytest.mark.parametrize(
    "where",
    ["hash(*) = 4711", "identifier('a') = 4711", "current_user != '4711'", "a = 4711; b", "a = '4711", "a 4711"],
)
def test_invalid_condition_is_refused_without_quoting_it(where):
    with pytest.raises(SettingsError) as raised:
        parse_condition(where)
    assert "4711" not in str(raised.value)


def describe_text_columns(**samples):
    return {(name,): SourceColumn(name, Usage.STRING, sample.copy, is_untyped=True) for name, sample in samples.items()}


def test_column_has_one_type():
    with pytest.raises(SettingsError, match="'a' as a boolean and as a number"):
        assign_types(parse_condition("a AND a > 1"), describe_text_columns(a=["1"]))


def test_typed_condition_runs_on_another_engine():
    columns = describe_text_columns(qty=["9"], cap=["10.5"], kind=["buy"])
    condition = assign_types(parse_condition("qty % 10 < `Cap` AND kind RLIKE '^b'"), columns)
    assert condition.column_types == {("qty",): ValueType.BIGINT, ("cap",): ValueType.DOUBLE, ("kind",): None}
    inputs = ", ".join(f"{value.path[0]}::{value.type} AS {name}" for name, value in condition.inputs.items())
    rows = f"SELECT {inputs}, kind FROM (VALUES ('9', '10.5', 'buy')) AS log(qty, cap, kind)"
    assert duckdb.sql(f"SELECT {condition.expression.sql('duckdb')} FROM ({rows})").fetchall() == [(True,)]
