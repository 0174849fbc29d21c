"""Whether packed blocks move to the driver, and the estimates of its memory."""

import logging
from types import SimpleNamespace

import psutil
import pytest

from popbias_spark import audit
from popbias_spark.analysis import block_matrix, gram_operator, shuffled_baseline
from popbias_spark.config.audit_settings import AuditSettings
from popbias_spark.execution import planner
from popbias_spark.execution.engine_factory import create_engine
from popbias_spark.execution.executor_cache import ExecutorFileCache
from popbias_spark.execution.matrix_cost import MatrixSize
from popbias_spark.spark import available_memory
from popbias_spark.spark.session import _build_spark_conf
from popbias_spark.stage_timer import progress_logger
from tests.execution.test_planner import DRIVER, create_capabilities
from tests.support import reference
from tests.support.log_reports import build_log_report

GIB = 2**30


def create_size(edge_count, item_count=400_000, wedges_per_edge=30):
    return MatrixSize(edge_count // 10, item_count, edge_count, wedges_per_edge * edge_count, 4 * edge_count)


@pytest.mark.parametrize(
    ("cores", "free_gib", "size", "settings", "expected"),
    [
        (2, 16, create_size(13_000_000), {}, "driver"),
        (64, 16, create_size(13_000_000), {}, "driver"),
        (2, 16, create_size(200_000_000), {}, "driver"),
        (64, 16, create_size(200_000_000), {}, "executors"),
        (64, 16, create_size(13_000_000, wedges_per_edge=5000), {}, "executors"),
        (2, 8, create_size(200_000_000), {}, "executors"),
        (2, 16, create_size(13_000_000, item_count=13_000_000), {}, "executors"),
        (2, 4, create_size(13_000_000), {"k": 200}, "executors"),
        (2, -1, create_size(13_000_000), {}, "executors"),
        (2, 16, create_size(13_000_000), {"driver_memory_gib": 1}, "executors"),
        (2, 16, create_size(13_000_000), {"whole_rows": 0}, "executors"),
        (2, 16, create_size(13_000_000), {"solver": "mllib"}, "executors"),
        (2, 1000, create_size(2_100_000_000), {}, "executors"),
    ],
)
def test_blocks_move_only_if_the_driver_is_faster_and_has_the_memory(cores, free_gib, size, settings, expected):
    engine = create_capabilities(cores, measure_free_driver_bytes=lambda: free_gib * GIB)
    audit_settings = AuditSettings(**settings)
    plan = planner.plan_execution(engine, planner.InputSize(size.edge_count, size.nbytes), audit_settings, DRIVER)
    matrix_engine = planner.choose_matrix_engine(engine, plan, audit_settings, size)
    assert ("executors" if matrix_engine is engine else "driver") == expected


@pytest.mark.parametrize(
    ("settings", "cgroup_gib", "expected_mib"),
    [
        ({"master": "yarn"}, 64, 16 * 1024),
        ({"master": "k8s://m"}, 6, 1536),
        ({"master": "yarn", "submit.deployMode": "cluster"}, 64, -486),
        ({"master": "yarn", "submit.deployMode": "cluster", "driver.memoryOverhead": "4g"}, 64, 3200),
        ({"master": "yarn", "submit.deployMode": "cluster", "driver.memoryOverheadFactor": "0.5"}, 64, 1152),
    ],
)
def test_free_driver_memory_excludes_the_heap_and_respects_the_container(
    monkeypatch, settings, cgroup_gib, expected_mib
):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB, available=20 * GIB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=GIB // 2))
    monkeypatch.setattr(available_memory, "read_cgroup_memory_limit", lambda: cgroup_gib * GIB)
    conf = {f"spark.{key}": value for key, value in settings.items()}
    assert round(available_memory.measure_free_driver_bytes(conf.get, 4 * GIB) / 2**20) == expected_mib


def test_blocks_collected_in_batches_give_the_reference_report(any_spark, monkeypatch, caplog):
    monkeypatch.setattr(planner, "_fits_on_driver", lambda *_: False)
    monkeypatch.setattr(block_matrix, "_COLLECT_BATCH_BYTES", 10_000)
    monkeypatch.setattr(progress_logger, "handlers", [caplog.handler])
    matrix = reference.generate_random_matrix(0, 400, 260, 0.05)
    log = reference.convert_to_events(matrix)
    with caplog.at_level(logging.DEBUG, progress_logger.name):
        report = audit(any_spark.createDataFrame(log), k=3, block_rows=1000)
    assert "packed blocks move to the driver" in caplog.text
    reference.assert_report_matches(report.row(), matrix)
    local_report = build_log_report(log, k=3, block_rows=1000)
    assert report.cos_theta_1_shuffled == pytest.approx(local_report.cos_theta_1_shuffled, abs=1e-6)
    assert report.forecast_lift == pytest.approx(local_report.forecast_lift, rel=1e-4)


def test_blocks_cached_in_files_give_the_reference_report(any_spark, monkeypatch):
    caches = []

    def create_cache(*arguments):
        caches.append(ExecutorFileCache(*arguments))
        return caches[-1]

    monkeypatch.setattr(type(create_engine(any_spark)), "create_file_cache", staticmethod(create_cache))
    monkeypatch.setattr(gram_operator, "MIN_FILE_CACHE_EDGES", 0)
    monkeypatch.setattr(shuffled_baseline, "_MAX_DRIVER_EDGES_FOR_SMALL_BLOCKS", 0)
    matrix = reference.generate_random_matrix(0, 400, 60, 0.1)
    log = reference.convert_to_events(matrix)
    report = audit(any_spark.createDataFrame(log), k=3, whole_rows=0)
    assert [(bool(cache._paths), cache._fallback) for cache in caches] == [(True, None), (True, None)]
    reference.assert_report_matches(report.row(), matrix)
    assert report.cos_theta_1_shuffled == pytest.approx(build_log_report(log, k=3).cos_theta_1_shuffled, abs=1e-6)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [({}, True), ({"encrypts_scratch_files": True}, False), ({"in_process": True}, False)],
)
def test_only_unencrypted_executors_cache_blocks_in_files(flags, expected):
    assert planner.can_cache_in_files(create_capabilities(**{"encrypts_scratch_files": False} | flags)) == expected


@pytest.mark.parametrize(
    ("settings", "key", "expected"),
    [
        ({}, "shuffle.compress", "false"),
        ({}, "rdd.compress", "false"),
        ({"shuffle.compress": "true"}, "shuffle.compress", "true"),
        ({"executor.extraJavaOptions": "-Xss4m"}, "executor.extraJavaOptions", "-Xss4m"),
        ({"executor.defaultJavaOptions": "-Xss4m"}, "executor.extraJavaOptions", None),
        ({}, "executorEnv.MALLOC_TRIM_THRESHOLD_", None),
        ({"executor.memoryOverhead": "6g", "executor.cores": "4"}, "executorEnv.MALLOC_TRIM_THRESHOLD_", str(2**28)),
    ],
)
def test_cluster_defaults_yield_to_the_user_and_to_small_containers(settings, key, expected):
    conf = {f"spark.{name}": value for name, value in ({"master": "yarn"} | settings).items()}
    assert _build_spark_conf(conf, hive=False, verbose=False).get(f"spark.{key}") == expected
