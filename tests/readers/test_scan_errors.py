"""Errors that the scan raises: the position of an invalid row, and columns that would give a misleading report."""

import re
import shlex
from contextlib import ExitStack

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from popbias_spark.analysis.snapshot_loader import load_snapshot
from popbias_spark.config.audit_settings import AuditSettings
from popbias_spark.errors import InputError, SettingsError
from popbias_spark.readers.interaction_log import open_log, translate_read_errors
from popbias_spark.spark.sql_utils import get_isolated_session
from tests.support.spark_helpers import write_log_file


def count_retained_rows(spark, location, **options):
    """Scan a log, and return the number of rows with both ids."""
    settings = AuditSettings.from_options(options)
    with translate_read_errors(settings), ExitStack() as scope:
        events, _ = load_snapshot(open_log(spark, location, settings, settings.slice_by), settings, scope)
    return events.row_counts.retained_by_slice.total()


def write_parquet_log(directory, **columns):
    """Write `columns` to a Parquet file in `directory`, and return its path."""
    pq.write_table(pa.table(columns), directory / "log.parquet", row_group_size=16)
    return directory / "log.parquet"


def test_malformed_json_line_is_numbered_across_splits(spark, tmp_path):
    lines = ['{"user": 1, "item": 2}\n\n'] * 4000
    write_log_file(tmp_path, "".join([*lines[:3500], '{"user": "secret"\n', *lines[3500:]]), "b [1].json")
    write_log_file(tmp_path, lines[0], "a.json")
    session = get_isolated_session(spark, {"spark.sql.files.maxPartitionBytes": "40000"})
    with pytest.raises(InputError, match=r"malformed.* See /\S+/b \[1\]\.json, line 7001\.$") as raised:
        count_retained_rows(session, tmp_path)
    assert "secret" not in str(raised.value)


def test_invalid_id_is_numbered_in_its_own_file(spark, tmp_path):
    write_log_file(tmp_path, "user,item,kind\n1,2,buy\n", "a.csv")
    write_log_file(tmp_path, "item;user;kind\n1;2;view\n1;2;buy\n1;1.2E+18;buy\n1;3;buy\n", "b.csv")
    with pytest.raises(InputError, match=r"rounded.*b\.csv, row 4 \(counting the header"):
        count_retained_rows(spark, tmp_path, where="kind = 'buy'")


def test_row_that_fails_time_format_inference_is_numbered(spark, tmp_path):
    file = write_log_file(tmp_path, "user,item,ts\n" + "1,2,30/1/2026\n" * 200 + "1,2\n")
    with pytest.raises(InputError, match=r"malformed.*log\.csv, row 202 "):
        count_retained_rows(spark, file)


def test_parquet_row_is_numbered(spark, tmp_path):
    file = write_parquet_log(tmp_path, user=range(40), item=range(40), ts=[20260101] * 36 + [7] + [20260102] * 3)
    with pytest.raises(InputError, match=r"does not parse.*log\.parquet, row 37\.$"):
        count_retained_rows(spark, file, snapshot="2026-01-02", window=1)


def test_mostly_missing_detected_user_column_raises(spark, tmp_path):
    file = write_parquet_log(tmp_path, user_id=[1, 2, None, None, None], anonymous_id=range(5), item=range(5))
    with pytest.raises(InputError, match=r"missing in 3 of 5 rows.*--user anonymous_id.*--user user_id"):
        count_retained_rows(spark, file)
    assert count_retained_rows(spark, file, user="anonymous_id") == 5
    assert count_retained_rows(spark, file, user="user_id") == 2


@pytest.mark.parametrize(
    ("role", "ids", "expected_counts"),
    [("item", ["(not set)", "a"], [10]), ("item", ["Unknown", "a"], [10, 20]), ("user", [-1, 4], [10, 20])],
)
def test_frequent_placeholder_raises_with_working_remedies(spark, tmp_path, role, ids, expected_counts):
    file = write_parquet_log(tmp_path, **{"user": range(20), "item": range(20), role: ids * 10})
    with pytest.raises(InputError, match=rf"{role} id is the placeholder .* in 10 of 20 rows") as raised:
        count_retained_rows(spark, file)
    remedies = [shlex.split(value)[0] for value in re.findall(r"--missing ('[^']*'|[\w-]+)", str(raised.value))]
    assert [count_retained_rows(spark, file, missing=remedy) for remedy in remedies] == expected_counts


def test_rare_placeholder_is_an_id(spark, tmp_path):
    file = write_parquet_log(tmp_path, user=range(20), item=["Unknown"] * 9 + ["a"] * 11)
    assert count_retained_rows(spark, file) == 20


def test_slice_column_that_identifies_users_raises(spark, tmp_path):
    users = list(range(30)) * 4
    emails = [f"person{user}@example.com" if user < 8 else None for user in users]
    genres = [index // 3 for index in range(120)]
    file = write_parquet_log(tmp_path, user=users, item=range(120), email=emails, genre=genres)
    with pytest.raises(SettingsError, match=r"'email' has 8 values.*identify users") as raised:
        count_retained_rows(spark, file, slice_by="email")
    assert "person" not in str(raised.value)
    assert count_retained_rows(spark, file, slice_by="genre") == 120


@pytest.mark.parametrize("name_template", ["user{}", "contact{}@example.com"])
def test_slice_column_with_user_ids_or_email_addresses_raises(spark, tmp_path, name_template):
    users = [f"user{index % 30}" for index in range(120)]
    referrers = [name_template.format(index % 3) for index in range(120)]
    file = write_parquet_log(tmp_path, user=users, item=range(120), referrer=referrers, shop=["a", "b"] * 60)
    with pytest.raises(SettingsError, match="'referrer' contains user ids or email addresses"):
        count_retained_rows(spark, file, slice_by="referrer")
    assert count_retained_rows(spark, file, slice_by="shop") == 120


@pytest.mark.parametrize("id_type", [int, str])
def test_slice_column_with_numeric_user_ids_raises(spark, tmp_path, id_type):
    user_ids = [*range(1, 21), *range(100_003, 900_000, 80_021)]
    users = [id_type(user) for user in user_ids] * 4
    file = write_parquet_log(
        tmp_path, user=users, item=range(120), host=user_ids[-3:] * 40, country=[*range(1, 9)] * 15
    )
    with pytest.raises(SettingsError, match="'host' contains user ids"):
        count_retained_rows(spark, file, slice_by="host")
    assert count_retained_rows(spark, file, slice_by="country") == 120
