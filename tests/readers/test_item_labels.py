"""Item categories, item tables that do not match the log, and label columns that identify users."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from popbias_spark import InputError
from popbias_spark.config.log_settings import LogSettings
from popbias_spark.readers.interaction_log import open_log
from popbias_spark.readers.item_labels import read_item_categories, read_item_labels

USERS = np.repeat(np.arange(12), 3)
EVENTS = pd.DataFrame({"user_id": USERS, "item_id": (USERS + np.tile([0, 1, 2], 12)) % 12})
TEXT_EVENTS = EVENTS.assign(user_id="u" + EVENTS.user_id.astype(str))
SPARSE_EVENTS = EVENTS.assign(user_id=EVENTS.user_id * 100_003)
EMAIL_EVENTS = EVENTS.assign(label=EVENTS.user_id.astype(str) + "@example.com")
ITEM_IDS = pa.array(range(12))


def read_categories(spark, events, item_table, trust_ids=False):
    log = open_log(spark, events, LogSettings(item_table=item_table))
    return read_item_categories(log, "label", ITEM_IDS, trust_ids).to_pylist()


@pytest.mark.parametrize(
    ("events", "item_table", "column"),
    [
        pytest.param(EVENTS, EVENTS, "user_id", id="log as item table"),
        pytest.param(EVENTS, EVENTS.rename(columns={"user_id": "label"}), "label", id="renamed numeric ids"),
        pytest.param(TEXT_EVENTS, pd.DataFrame({"id": [1, 2], "label": ["u7", "u8"]}), "label", id="uploader"),
        pytest.param(TEXT_EVENTS.assign(label="u" + (EVENTS.item_id % 2).astype(str)), None, "label", id="in the log"),
        pytest.param(SPARSE_EVENTS, pd.DataFrame({"id": [1, 2], "label": [700_021, 900_027]}), "label", id="sparse"),
        pytest.param(EVENTS, pd.DataFrame({"id": [5, 6], "uploader_id": [1, 11]}), "uploader_id", id="dense"),
        pytest.param(EMAIL_EVENTS, None, "label", id="email in the log"),
        pytest.param(EVENTS, EMAIL_EVENTS, "label", id="email in the item table"),
    ],
)
def test_column_that_identifies_users_is_rejected(spark, events, item_table, column):
    log = open_log(spark, events, LogSettings(item_table=item_table))
    with pytest.raises(InputError, match="contains user ids"):
        read_item_labels(log, "item_name", column)


def test_user_ids_are_rejected_as_categories(spark):
    with pytest.raises(InputError, match="contains user ids"):
        read_categories(spark, EVENTS, EVENTS.rename(columns={"user_id": "label"}))


def test_category_codes_that_overlap_with_user_ids_are_accepted(spark):
    item_table = pd.DataFrame({"id": range(12), "label": np.arange(12) // 2})
    assert read_categories(spark, EVENTS, item_table) == [[str(item // 2)] for item in range(12)]


@pytest.mark.parametrize(
    "columns", [{"id": [0, 0, 0, 0, 1], "label": [*"bbbab"]}, {"id": [0, 1], "label": [["b", "a"], ["b"]]}]
)
def test_item_has_every_category_in_the_item_table(spark, columns):
    assert read_categories(spark, EVENTS, pa.table(columns))[:3] == [["a", "b"], ["b"], []]


def test_stray_category_in_the_log_is_ignored(spark):
    events = pd.DataFrame({"user_id": 1, "item_id": [0, 0, 0, 0, 1, 1], "label": [*"aaabab"]})
    assert read_categories(spark, events, None)[:2] == [["a"], ["a", "b"]]


def test_item_table_with_other_ids_is_rejected(spark):
    item_table = pd.DataFrame({"id": ["00", "01", "02"], "label": "a"})
    with pytest.raises(InputError, match="0 of its 3 items"):
        read_item_labels(open_log(spark, EVENTS, LogSettings(item_table=item_table)), "item_name", "label")
    with pytest.raises(InputError, match="0 of its 3 items"):
        read_categories(spark, EVENTS, item_table, trust_ids=True)

    item_table["id"] = ["0", "01", "02"]
    with pytest.raises(InputError, match=r"1 of its 3 items.*--trust-ids"):
        read_categories(spark, EVENTS, item_table)
    assert read_categories(spark, EVENTS, item_table, trust_ids=True)[:2] == [["a"], []]
