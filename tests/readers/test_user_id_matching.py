"""Numeric user ids are distinguished from codes that overlap with them by chance."""

import numpy as np
import pytest

from popbias_spark.readers.user_id_matching import UserIdProbe, has_user_reference_name

DENSE_USERS = range(1, 20_000)


def are_user_ids(values, users, column_name="code"):
    probe = UserIdProbe(column_name, map(str, values))
    return probe.are_values_user_ids(set(probe.ids) & set(map(str, users)))


@pytest.mark.parametrize(("density", "value_count"), [(1e-5, 2), (0.002, 3), (0.1, 8), (0.5, 40)])
def test_sampled_users_are_ids_and_independent_numbers_are_not(density, value_count):
    rng = np.random.default_rng(0)
    id_range = int(2000 / density)
    for _ in range(20):
        users = 100_000 + rng.choice(id_range, 2000, replace=False)
        assert are_user_ids(rng.choice(users, value_count, replace=False), users)
        assert not are_user_ids(100_000 + rng.choice(id_range, value_count, replace=False), users)


@pytest.mark.parametrize(
    "codes", [range(1, 21), range(2000, 2027), [1, 18, 25, 35, 45, 50, 56], range(1000, 19_000, 1000), [0, -1]]
)
@pytest.mark.parametrize("users", [DENSE_USERS, range(1, 21), range(2000, 2027)])
def test_codes_are_not_user_ids(codes, users):
    assert not are_user_ids(codes, users)


def test_column_name_decides_between_dense_ids_and_codes():
    assert not are_user_ids([17, 933, 4021], DENSE_USERS, "store")
    assert are_user_ids([17, 933, 4021], DENSE_USERS, "uploader_id")
    assert are_user_ids(range(1, 200), DENSE_USERS, "referrer")
    assert not are_user_ids(range(1, 21), DENSE_USERS, "referrer")
    assert not are_user_ids([30_017, 30_933, 34_021], DENSE_USERS, "referrer")


def test_user_reference_names():
    assert all(map(has_user_reference_name, ["Referrer", "invitedBy", "friend_ids", "post.UserName", "toUserID"]))
    assert not any(map(has_user_reference_name, ["referrer_domain", "user_agent", "hobby", "author_id", "country"]))
