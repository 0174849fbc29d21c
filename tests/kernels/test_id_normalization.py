"""Encoding, normalization, validation and hashing of ids and slice names."""

from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from popbias_spark.errors import InputError, InvalidRowsError, create_source_changed_error
from popbias_spark.kernels.dictionary_encoding import encode_dictionary
from popbias_spark.kernels.event_chunks import encode_event_chunk
from popbias_spark.kernels.id_hashing import hash_ids
from popbias_spark.kernels.id_normalization import IdRules, encode_ids
from popbias_spark.kernels.packing import ItemIndex

TEXT_RULES = IdRules(trim=True, missing_markers=("NA",))


def encode_and_decode(column, rules=TEXT_RULES):
    """Return each row's normalized id, or "<input value>" for a missing id."""
    encoded = encode_ids(column, rules)
    return [
        f"<{encoded.missing_codes[code]}>" if code in encoded.missing_codes else encoded.ids[code].as_py()
        for code in encoded.codes
    ]


def test_string_ids_are_unchanged_except_for_integral_floats_and_whitespace():
    unchanged_ids = ["007", "7", "a", "A", "007.0", "1.10", "12E3", "na"]
    assert encode_and_decode(pa.array(unchanged_ids)) == unchanged_ids
    raw_ids = [*unchanged_ids, "17850.0", "-3.00", " b ", "NA", "", None]
    expected = [*unchanged_ids, "17850", "-3", "b", "<NA>", "<(empty)>", "<(empty)>"]
    assert encode_and_decode(pa.array(raw_ids)) == expected


def test_floats_become_integers_and_nan_is_missing():
    assert encode_and_decode(pa.array([17850.0, float("nan"), None]), IdRules()) == [17850, "<NaN>", "<(empty)>"]


def test_missing_markers_apply_to_integers():
    assert encode_and_decode(pa.array([5, -1]), IdRules(missing_markers=("-1",))) == [5, "<-1>"]


@pytest.mark.parametrize(
    "column",
    [["1.20564E+18"], ["1,20564E+18"], ["1e+17"], ["9007199254740992.0"], [2.0**53], pa.array([2.0**24], pa.float32())],
)
def test_rounded_ids_are_rejected(column):
    with pytest.raises(InvalidRowsError, match="rounded"):
        encode_ids(pa.array(column), IdRules())


@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1))
def test_an_integer_and_its_decimal_string_have_the_same_hash(integers):
    # Slicing gives the array a nonzero offset.
    strings = pa.array(["skipped", *map(str, integers)])[1:]
    assert np.array_equal(hash_ids(pa.array(integers)), hash_ids(strings))


@pytest.mark.parametrize(
    "column", [["[1]"], ["a", "['x', 'y']"], ['{"id":1}'], ["A1 A2", "A3", "A4 A1 A2"], ["1|2", "3"]]
)
def test_serialized_lists_are_rejected(column):
    with pytest.raises(InvalidRowsError, match="lists"):
        encode_ids(pa.array(column), IdRules())


@pytest.mark.parametrize("column", [["[unknown]", "[REC] 2"], ["12|3", "14|5"], ["Apollo 13", "300", "Rocky 2 3"]])
def test_titles_and_composite_ids_are_accepted(column):
    assert encode_and_decode(pa.array(column)) == column


def test_a_header_among_the_data_rows_is_rejected():
    with pytest.raises(InvalidRowsError, match="header"):
        encode_ids(pa.array(["1", "2", "userId"]), IdRules())


@pytest.mark.parametrize("label", ["Total", " TOTAL ", "Grand total", "Subtotal:", "Sum"])
def test_a_footer_label_is_rejected_unless_it_can_be_an_id(label):
    with pytest.raises(InvalidRowsError, match="footer"):
        encode_ids(pa.array(["17", "u9", "guest", None, label]), TEXT_RULES)
    assert encode_and_decode(pa.array(["17", "anna", "bo", label])) == ["17", "anna", "bo", label.strip()]
    assert encode_and_decode(pa.array(["17", label]), IdRules()) == ["17", label]


@given(st.lists(st.none() | st.integers(-20, 20) | st.integers(-(2**63), 2**63 - 1), max_size=30), st.integers(0, 2))
def test_dictionary_encoding_round_trips(integers, offset):
    column = pa.array(integers, pa.int64())[offset:]
    values, codes = encode_dictionary(column)
    assert values.take(codes).to_pylist() == column.to_pylist()
    assert len(values) == len(set(column.to_pylist()))


@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1, unique=True))
def test_item_index_finds_ids_without_a_hash_table(integers):
    ids = pa.array(integers, pa.int64())
    sorted_ids = ids.take(np.argsort(hash_ids(ids)))
    with mock.patch.object(pc, "index_in", side_effect=AssertionError):
        indices = ItemIndex.from_ids(sorted_ids).find_indices(ids)
    assert indices.tolist() == list(map(sorted_ids.to_pylist().index, integers))


def test_item_index_resolves_hash_collisions_and_rejects_unknown_ids():
    ids = pa.array(["1", str(2**64 + 1), "x"], pa.large_string())
    assert hash_ids(ids)[0] == hash_ids(ids)[1]
    index = ItemIndex.from_ids(ids.take(np.argsort(hash_ids(ids))))
    assert index.ids.take(index.find_indices(ids)) == ids
    with pytest.raises(InputError) as raised:
        index.find_indices(pa.array(["new"], pa.large_string()))
    assert str(raised.value) == str(create_source_changed_error())


@given(
    st.lists(st.none() | st.sampled_from(["", "all", "(missing)", "all\n"]) | st.text("al\\", max_size=4), min_size=1)
)
def test_slice_names_are_unique_and_reserved_names_are_escaped(values):
    table = pa.table({"user": [1] * len(values), "item": [1] * len(values), "slice": pa.array(values, pa.string())})
    slices = encode_event_chunk(table, IdRules()).slices
    expected_names = [
        "\\" + value if value in ("all", "(missing)") or value[:1] == "\\" else value for value in filter(None, values)
    ]
    names = slices.ids.take(slices.codes).to_pylist()
    assert [name for name, value in zip(names, values, strict=True) if value] == expected_names
    assert all(name == "(missing)" for name, value in zip(names, values, strict=True) if not value)
    assert len(set(names)) == len(slices.ids)
