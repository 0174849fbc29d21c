"""Normalization and validation of ids. The rules run on a chunk's distinct values, not on its rows."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from popbias_spark.errors import InvalidRowsError
from popbias_spark.kernels.dictionary_encoding import encode_dictionary

INTEGRAL_FLOAT_PATTERN = r"^(-?(?:0|[1-9]\d*))\.0+$"
_SCIENTIFIC_PATTERN = r"^-?\d(?:(?:[.,]\d+)?[eE]\+|[.,]\d+[eE])\d+$"
_BRACKETED_PATTERN = r"""^\[(?:.*,.*|[\d. ]*|['"].*['"])\]$|^\{['"].*\}$"""
_HEADER_PATTERN = r"(?i:^(?:user|customer|item|product|movie)[_ ]?id$)"
_FOOTER_PATTERN = r"(?i:^(?:grand |sub-?)?(?:totals?|sum):?$)"
_CODE_PATTERN = r"[A-Za-z_]*\d[\d-]*"
_CODE_LIST_PATTERN = rf"^{_CODE_PATTERN}(?:[ ,;|] ?{_CODE_PATTERN})*$"
_MAX_PLACEHOLDER_IDS = 10

# Error messages in this module continue the phrase "the user column" or "the item column".
_SERIALIZED_LISTS_MESSAGE = (
    "contains lists serialized as text, and each list would count as one id. Write one event per row, or store the"
    " lists as arrays in Parquet or JSON"
)
_ROUNDED_IDS_MESSAGE = (
    "contains ids that were rounded by a spreadsheet or a floating-point column (formatted like 1.5E+18), so distinct"
    " ids may have been merged. Export the column again as text or integers"
)


@dataclass(frozen=True)
class IdRules:
    """Options for id normalization.

    Attributes:
        trim: Whether to strip whitespace and reject footer rows, as delimited text requires.
        missing_markers: Values that denote a missing id, in addition to null, NaN and the empty string.
    """

    trim: bool = False
    missing_markers: tuple[str, ...] = ()


@dataclass(frozen=True)
class EncodedColumn:
    """A dictionary-encoded column.

    Attributes:
        ids: The dictionary. Normalization can make two entries equal.
        codes: Each row's index into `ids`.
        missing_codes: For each code that denotes a missing id, the input value formatted for the report.
    """

    ids: pa.Array
    codes: np.ndarray
    missing_codes: dict[int, str]


def encode_ids(column: pa.Array, rules: IdRules) -> EncodedColumn:
    """Dictionary-encode `column`, and normalize its distinct values according to `rules`.

    Raises:
        InvalidRowsError: `normalize_ids` rejects the values, or they include a footer label.
    """
    raw_ids, codes = encode_dictionary(column)
    if rules.trim:
        raw_ids = pc.utf8_trim_whitespace(raw_ids)
    ids = normalize_ids(raw_ids, rules.missing_markers)
    if rules.trim and _has_footer(ids):
        raise InvalidRowsError("contains a label such as Total, which indicates a footer row. Remove that row")
    null_codes = np.flatnonzero(ids.is_null().to_numpy(zero_copy_only=False)).tolist()
    missing_codes = {code: _format_missing_value(raw_ids[code].as_py()) for code in null_codes}
    fill_value = 0 if pa.types.is_integer(ids.type) else ""
    return EncodedColumn(ids.fill_null(fill_value) if null_codes else ids, codes, missing_codes)


def normalize_ids(ids: pa.Array, missing_markers: tuple[str, ...] = ()) -> pa.Array:
    """Convert `ids` to int64 or large_string, with null for NaN, empty strings and `missing_markers`.

    Raises:
        InvalidRowsError: `ids` contains fractions, rounded numbers, invalid UTF-8, a header or serialized lists.
    """
    if pa.types.is_floating(ids.type):
        ids = _convert_float_ids(ids)
    if pa.types.is_integer(ids.type):
        if not missing_markers:
            return ids
        return _set_null(ids, pc.is_in(ids.cast(pa.string()), pa.array(missing_markers)))
    try:
        ids.validate(full=True)
    except pa.ArrowInvalid:
        raise InvalidRowsError("contains text that is not UTF-8. Store the column as binary") from None
    ids = _set_null(ids, pc.is_in(ids, pa.array(["", *missing_markers])))
    # One combined scan is enough in the common case, where no pattern matches.
    if _has_match(ids, f"{INTEGRAL_FLOAT_PATTERN}|{_SCIENTIFIC_PATTERN}|{_BRACKETED_PATTERN}|{_HEADER_PATTERN}"):
        if _has_match(ids, _HEADER_PATTERN):
            raise InvalidRowsError(
                "contains a column name, which indicates a header row among the data rows. Move it to the first line"
            )
        if _has_match(ids, _BRACKETED_PATTERN):
            raise InvalidRowsError(_SERIALIZED_LISTS_MESSAGE)
        ids = _normalize_float_strings(ids)
    if _contains_code_lists(ids[:1000].drop_null()):
        raise InvalidRowsError(_SERIALIZED_LISTS_MESSAGE)
    return ids.cast(pa.large_string())


def _has_match(ids: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(ids, pattern)).as_py())


def _has_footer(ids: pa.Array) -> bool:
    """Return whether a label such as "Total" occurs among ids that nearly all contain digits.

    Such a column has only a few digit-free placeholders, like "guest". In a column of names, "Total" is a valid id.
    """
    digit_free_ids = ids.filter(pc.invert(pc.match_substring_regex(ids, r"\d")))
    footer_count = count_true(pc.match_substring_regex(digit_free_ids, _FOOTER_PATTERN))
    placeholder_count = len(digit_free_ids) - footer_count
    digit_id_count = len(ids) - ids.null_count - len(digit_free_ids)
    return footer_count > 0 and placeholder_count <= min(_MAX_PLACEHOLDER_IDS, digit_id_count)


def _contains_code_lists(ids: pa.Array) -> bool:
    """Return whether `ids` are delimited lists like "N10 N20 N30". Composite ids have a constant number of parts."""
    separator_counts = pc.count_substring_regex(ids, "[ ,;|]+").to_numpy()
    if len(set(separator_counts)) < 2 or 4 * np.count_nonzero(separator_counts) <= len(separator_counts):
        return False
    return pc.all(pc.match_substring_regex(ids, _CODE_LIST_PATTERN)).as_py()


def _set_null(ids: pa.Array, mask: pa.Array) -> pa.Array:
    return pc.if_else(mask, None, ids) if pc.any(mask).as_py() else ids


def _convert_float_ids(ids: pa.Array) -> pa.Array:
    values = ids.to_numpy(zero_copy_only=False)
    is_missing = np.isnan(values)
    exact_integer_limit = 2 ** (np.finfo(values.dtype).nmant + 1)
    if np.any(np.abs(values) >= exact_integer_limit):
        raise InvalidRowsError(_ROUNDED_IDS_MESSAGE)
    if np.any(values[~is_missing] % 1):
        raise InvalidRowsError("contains fractions, but a numeric id must be an integer. Check the column name")
    return pa.array(np.where(is_missing, 0, values).astype(np.int64), mask=is_missing)


def _normalize_float_strings(ids: pa.Array) -> pa.Array:
    """Rewrite strings like "17850.0" as "17850"."""
    integral_values = ids.filter(pc.match_substring_regex(ids, INTEGRAL_FLOAT_PATTERN)).cast(pa.float64())
    if _has_match(ids, _SCIENTIFIC_PATTERN) or np.any(np.abs(integral_values.to_numpy()) >= 2**53):
        raise InvalidRowsError(_ROUNDED_IDS_MESSAGE)
    return pc.replace_substring_regex(ids, INTEGRAL_FLOAT_PATTERN, r"\1")


def _format_missing_value(value: object) -> str:
    if value in (None, ""):
        return "(empty)"
    if isinstance(value, float) and np.isnan(value):
        return "NaN"
    return str(value)


def count_true(mask: pa.Array) -> int:
    """Count the true values in `mask`. `BooleanArray.true_count` can crash the process before Arrow 16."""
    return pc.sum(mask, min_count=0).as_py()
