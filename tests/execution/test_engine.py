"""The contract of every `Engine` implementation. With SPARK_REMOTE set, the Spark engine is `ConnectEngine`."""

import errno
from contextlib import ExitStack

import numpy as np
import pytest

from popbias_spark.errors import InputError
from popbias_spark.execution import connect_engine
from popbias_spark.execution.engine import MAX_COLLECT_BYTES
from popbias_spark.execution.engine_factory import create_engine
from popbias_spark.execution.executor_cache import ExecutorFileCache
from popbias_spark.execution.local_engine import LocalEngine
from popbias_spark.spark.compatibility import is_connect
from popbias_spark.spark.task_errors import translate_spark_errors


@pytest.fixture(params=["local", "spark"])
def engine(request, any_spark):
    """Each engine, with two cores."""
    spark_engine = create_engine(any_spark)
    return spark_engine if request.param == "spark" else LocalEngine(2, host=spark_engine)


@pytest.fixture
def scope():
    """An ExitStack that closes at the end of the test."""
    with ExitStack() as stack:
        yield stack


def collect_partitions(collection):
    """Return the sorted values of each partition, and assert that a task ran for every partition index."""
    indexed_partitions = collection.map_partitions(lambda index, values: [(index, sorted(values))]).collect()
    assert [index for index, _ in indexed_partitions] == list(range(collection.partition_count))
    return [values for _, values in indexed_partitions]


def test_map_preserves_partitions_and_order(engine):
    collection = engine.parallelize([3, 0, 2]).flat_map(range).map(str)
    assert collection.collect() == collection.collect_in_batches() == ["0", "1", "2", "0", "1"]
    assert collect_partitions(collection) == [["0", "1", "2"], [], ["0", "1"]]
    assert engine.cores == 2
    assert engine.task_bytes > 2**27


def test_partition_by_creates_one_partition_per_key_including_empty_ones(engine):
    pairs = engine.parallelize([[(4, "a"), (0, "b")], [(4, "c"), (2, "d")]]).flat_map(iter)
    assert collect_partitions(pairs.partition_by(6)) == [["b"], [], ["d"], [], ["a", "c"], []]
    assert pairs.map_groups(6, lambda key, values: [(key, len(values))]).collect() == [(0, 1), (2, 1), (4, 2)]


def test_union_zip_partitions_and_coalesce(engine, scope):
    first = engine.parallelize([1, 2]).persist(scope)
    second = engine.parallelize([3, 4]).map(abs)
    union = first.union(second, first)
    assert collect_partitions(union) == [[1], [2], [3], [4], [1], [2]]
    assert first.zip_partitions(second).collect() == [(1, 3), (2, 4)]
    coalesced_partitions = collect_partitions(union.coalesce(2))
    assert len(coalesced_partitions) <= 2
    assert sorted(value for values in coalesced_partitions for value in values) == [1, 1, 2, 2, 3, 4]


@pytest.mark.parametrize("state_bytes", [1, MAX_COLLECT_BYTES // 2], ids=["on driver", "in tree"])
def test_aggregate_combines_in_partition_order(engine, state_bytes):
    collection = engine.parallelize("abcde")
    result = collection.aggregate(lambda letters, suffix: "".join(letters) + suffix, ".", state_bytes=state_bytes)
    assert result == "a.b.c.d.e."


def test_persist_computes_once_and_releases_cache(engine, any_spark):
    def get_cache_state():
        persisted_rdds = [] if is_connect(any_spark) else any_spark.sparkContext._jsc.getPersistentRDDs()
        return len(persisted_rdds), any_spark.catalog.listTables()

    initial_state = get_cache_state()
    with ExitStack() as outer_scope:
        with ExitStack() as inner_scope:
            upstream = engine.parallelize([0, 1]).map(lambda _: np.random.default_rng().random()).persist(inner_scope)
            expected = upstream.collect()
            downstream = upstream.map(float).persist(outer_scope, eager=True)
        assert downstream.collect() == downstream.collect_in_batches() == downstream.collect() == expected
    assert get_cache_state() == initial_state


def test_persist_stores_values_larger_than_memory_only_on_disk(any_spark, scope):
    spark_engine = create_engine(any_spark)
    for nbytes, expected_use_memory in ((1, True), (2**50, False)):
        collection = spark_engine.parallelize([1, 2]).map(np.ones).persist(scope, eager=True, nbytes=nbytes)
        assert is_connect(any_spark) or collection.rdd.getStorageLevel().useMemory == expected_use_memory
        assert [array.tolist() for array in collection.collect()] == [[1], [1, 1]]


def create_file_cache(any_spark, scope):
    """Return a file cache of two random numbers, and a fallback that has the numbers 1 and 2."""
    spark_engine = create_engine(any_spark)
    source = spark_engine.parallelize([0, 1]).map(lambda _: np.random.default_rng().random())
    return ExecutorFileCache(source, scope, lambda: spark_engine.parallelize([1, 2]))


def test_file_cache_computes_once_and_deletes_its_files(any_spark):
    with ExitStack() as cache_scope:
        cache = create_file_cache(any_spark, cache_scope)
        numbers = cache.aggregate(list)
        assert len(numbers) == 2
        assert all(0 <= number < 1 for number in numbers)
        assert cache.aggregate(lambda values, factor: factor * sum(values), 3) == pytest.approx(3 * sum(numbers))
        paths = cache._paths.collect()
        assert [path.exists() for path in paths] == [True, True]
    assert [path.exists() for path in paths] == [False, False]


def test_file_cache_uses_the_fallback_once_a_file_is_absent(any_spark, scope):
    cache = create_file_cache(any_spark, scope)
    cache.aggregate(list)
    cache._paths.collect()[1].unlink()
    assert cache.aggregate(list) == cache.aggregate(list) == [1, 2]


def test_file_cache_uses_the_fallback_if_a_file_cannot_be_written(any_spark, scope):
    def fail_to_write(number):
        yield number
        raise OSError(errno.ENOSPC, "No space left on device")

    source = create_engine(any_spark).parallelize([1, 2])
    assert ExecutorFileCache(source.flat_map(fail_to_write), scope, lambda: source).aggregate(list) == [1, 2]


def test_values_larger_than_grpc_message_limit(engine, scope, monkeypatch):
    monkeypatch.setattr(connect_engine, "MAX_COLLECT_BYTES", 2**26)
    large_array = np.arange(9_000_000)
    broadcast = engine.broadcast(large_array, scope)
    products = engine.parallelize([1, 2]).map(lambda factor: broadcast.value * factor).collect_in_batches()
    assert len(products) == 2
    for factor, product in enumerate(products, 1):
        assert np.array_equal(product, large_array * factor)


def test_read_arrow_tables_returns_each_row_once(engine, any_spark, scope):
    # The column names equal those that ConnectEngine uses internally.
    columns = ["id AS partition_index", "string(id) AS payload"]
    frame = any_spark.range(0, 30_000, 1, 4).where("id >= 8000").selectExpr(*columns)
    tables = engine.read_arrow_tables(frame).persist(scope)
    rows = [row for table in tables.collect_in_batches() for row in table.to_pylist()]
    assert rows == [{"partition_index": row_id, "payload": str(row_id)} for row_id in range(8000, 30_000)]
    assert tables.aggregate(lambda partition: sum(map(len, partition))) == 22_000
    assert engine.read_arrow_tables(frame.where("false")).collect() == []


def test_factorise_array_matches_numpy_svd(engine):
    rows = np.random.default_rng(0).normal(size=(12, 3))
    eigenvalues, right_vectors = engine.factorise_array(rows)
    _, sigma, expected_vectors = np.linalg.svd(rows)
    assert eigenvalues == pytest.approx(sigma**2)
    np.testing.assert_allclose(np.abs(expected_vectors @ right_vectors), np.eye(3), atol=1e-9)


def test_task_error_propagates_to_caller(engine):
    def raise_input_error(_):
        raise InputError("a message with {braces}.")

    with pytest.raises(InputError, match=r"^a message with \{braces\}\.$"), translate_spark_errors():
        engine.parallelize([0]).map(raise_input_error).collect()
