"""Decide whether a column's values are user ids, from one membership test against the log's users.

Numeric codes overlap with numeric user ids by chance. The test therefore also probes the integers around each number,
whose match rate estimates that chance.
"""

import re
from collections.abc import Collection, Iterable

import numpy as np
from scipy.special import bdtrc

from popbias_spark.redaction import is_missing_user_placeholder

_INTEGER = re.compile(r"-?(0|[1-9][0-9]*)")
# Matched against a column name in snake case. `author` and `seller` are absent, since they are seldom the log's users.
_USER_REFERENCE_NAME = re.compile(
    r"(?:.*_)?(?:user_?(?:name)?|login|referr?er|inviter|uploader|friend|follower|followee|sender|recipient|by)(?:_?id)?s?"
)
# Smaller numbers are usually codes, and have too few neighbours.
_MIN_ID_MAGNITUDE = 1000
_MAX_PROBED_NUMBER_COUNT = 50
_NEIGHBOUR_COUNT = 5000
_MIN_MATCH_SHARE = 0.25
_SIGNIFICANCE_LEVEL = 1e-6
# Codes such as 1 to 20 fill more than this share of their range.
_MIN_CODE_DENSITY = 0.25
# Even a column named `referrer` can have this many codes.
_MAX_REFERENCE_CODE_COUNT = 20


def is_integer_text(value: str) -> bool:
    """Return whether `value` is an integer without leading zeros."""
    return bool(_INTEGER.fullmatch(value))


def has_user_reference_name(column_name: str) -> bool:
    """Return whether `column_name`, like `referrer` or `invitedBy`, suggests that its values are users."""
    snake_case_name = re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", column_name).lower()
    return bool(_USER_REFERENCE_NAME.fullmatch(snake_case_name))


class UserIdProbe:
    """A test of whether the distinct `values` of the column `column_name` are user ids.

    Attributes:
        ids: The ids to look up in the log's user column. If there are none, the values are not user ids.
    """

    def __init__(self, column_name: str, values: Iterable[str]) -> None:
        distinct_values = {value for value in values if not is_missing_user_placeholder(value)}
        self._texts = {value for value in distinct_values if not is_integer_text(value)}
        self._has_reference_name = has_user_reference_name(column_name)
        numbers = sorted(map(int, distinct_values - self._texts))
        is_compact = len(numbers) > 1 and len(numbers) > _MIN_CODE_DENSITY * (numbers[-1] - numbers[0] + 1)
        if is_compact and (len(numbers) <= _MAX_REFERENCE_CODE_COUNT or not self._has_reference_name):
            numbers = []
        if not self._has_reference_name:
            numbers = [number for number in numbers if abs(number) >= _MIN_ID_MAGNITUDE]
        numbers = numbers[:: len(numbers) // _MAX_PROBED_NUMBER_COUNT + 1]
        self._neighbours_by_number = {str(number): _list_neighbours(number, len(numbers)) for number in numbers}
        self.ids = sorted(self._texts.union(self._neighbours_by_number, *self._neighbours_by_number.values()))

    def are_values_user_ids(self, user_ids: Collection[str]) -> bool:
        """Return the result of the test. `user_ids` are those of `ids` that the log's user column contains."""
        if 2 * len(self._texts.intersection(user_ids)) > len(self._texts):
            return True
        number_count = len(self._neighbours_by_number)
        match_count = sum(number in user_ids for number in self._neighbours_by_number)
        if self._has_reference_name and number_count > 1 and 2 * match_count > number_count:
            return True
        if match_count <= _MIN_MATCH_SHARE * number_count:
            return False
        match_rates = [
            (len(neighbours.intersection(user_ids)) + 1) / (len(neighbours) + 1)
            for neighbours in self._neighbours_by_number.values()
        ]
        return bool(bdtrc(match_count - 1, number_count, np.mean(match_rates)) < _SIGNIFICANCE_LEVEL)


def _list_neighbours(number: int, number_count: int) -> set[str]:
    radius = min(abs(number) // 10, _NEIGHBOUR_COUNT // (2 * number_count))
    return {str(number + offset) for offset in range(-radius, radius + 1) if offset}
