"""Dictionary encoding gives each distinct value one code, on every fast path."""

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from popbias_spark.kernels import string_encoding
from popbias_spark.kernels.dictionary_encoding import encode_dictionary

# Strings that differ in one byte, before or after a word boundary.
STRINGS = st.none() | st.builds(
    lambda head, length, tail: head + "x" * length + tail,
    *[st.text("\0é", max_size=1), st.sampled_from([0, 6, 7, 8, 15, 16]), st.text("\0a", max_size=2)],
)


def assert_encodes(column):
    values, codes = encode_dictionary(column)
    assert values.take(codes).to_pylist() == column.to_pylist()
    assert len(values) == len(set(column.to_pylist()))


@given(st.lists(STRINGS, min_size=2), st.sampled_from([pa.string(), pa.large_string()]))
def test_strings_are_encoded(strings, string_type):
    column = pa.array(strings, string_type)
    assert string_encoding.encode_strings(column[1:])
    assert_encodes(column[1:])
    assert_encodes(column.dictionary_encode()[1:])


@given(st.lists(st.integers(0, 300), min_size=5), st.sampled_from([-(2**63), -150, 0, 2**63 - 301]))
def test_dense_integers_are_encoded(offsets, minimum):
    assert_encodes(pa.array([minimum + offset for offset in offsets], pa.int64()))


def test_hash_collision_does_not_merge_strings(monkeypatch):
    monkeypatch.setattr(string_encoding, "_hash_words", lambda *arrays: np.zeros(len(arrays[-1]), np.uint64))
    for strings in (["a", "b"], ["a", "ab"], ["12345678", "12345679"], ["", None], [None, ""]):
        assert_encodes(pa.array(strings))
