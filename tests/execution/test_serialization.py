"""The payload format of the Spark engines."""

import io

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as array_strategies

from popbias_spark.execution import connect_engine
from popbias_spark.execution.serialization import PayloadSerializer

ARRAYS = array_strategies.arrays(
    st.sampled_from([np.uint8, np.uint16, np.float32, np.int64]), array_strategies.array_shapes(min_side=0, max_dims=2)
)


def serialize_stream(values):
    stream = io.BytesIO()
    PayloadSerializer().dump_stream(values, stream)
    return stream.getvalue()


def assert_equal_arrays(actual_arrays, expected_arrays):
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
        # numba compiles a kernel again for a read-only or unaligned argument.
        assert actual.flags.writeable
        assert actual.flags.aligned


@given(st.lists(ARRAYS, max_size=4), st.lists(st.none() | st.text(), max_size=5))
def test_rdd_stream_preserves_arrays_of_any_layout(arrays, strings):
    arrays = [view for array in arrays for view in (array, array.T, array[::2])]
    ids = pa.array(strings, pa.large_string())[1:]
    stream = io.BytesIO(serialize_stream([arrays, ids, None]))
    actual_arrays, actual_ids, last_value = PayloadSerializer().load_stream(stream)
    assert_equal_arrays(actual_arrays, arrays)
    assert actual_ids.equals(ids)
    assert last_value is None


@given(st.lists(st.none() | st.integers(-(2**31) - 1, 2**31) | st.sampled_from([-(2**63), -(2**31) - 1, 2**31])))
def test_int64_ids_are_preserved(integers):
    ids = pa.array(integers, pa.int64())[1:]
    [actual_ids] = PayloadSerializer().load_stream(io.BytesIO(serialize_stream([ids])))
    assert actual_ids.equals(ids)


def test_small_int64_ids_take_four_bytes():
    assert len(serialize_stream([pa.array(range(10_000))])) == pytest.approx(40_000, abs=500)


def test_a_truncated_rdd_stream_is_an_error():
    with pytest.raises(EOFError, match="expected"):
        list(PayloadSerializer().load_stream(io.BytesIO(serialize_stream([np.arange(9)])[:-1])))


@given(st.lists(st.lists(ARRAYS, max_size=3), min_size=1, max_size=3), st.integers(8, 500), st.integers(1, 40))
def test_connect_rows_preserve_partitions_in_any_batching(partitions, fragment_bytes, batch_rows):
    table = pa.Table.from_batches(connect_engine._encode_values(enumerate(partitions), fragment_bytes))
    batches = table.combine_chunks().to_batches(batch_rows)
    actual_partitions = {index: list(values) for index, values in connect_engine._decode_payloads(batches)}
    assert list(actual_partitions) == list(range(len(partitions)))
    for index, arrays in enumerate(partitions):
        assert_equal_arrays(actual_partitions[index], arrays)
