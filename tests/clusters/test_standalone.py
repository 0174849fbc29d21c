"""A standalone master with two workers, which lack the package and have an unwritable home directory."""

import json
import subprocess
import sys
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from deltalake import write_deltalake

from tests.clusters.installations import (
    FAST_STARTUP_JVM_OPTION,
    PROJECT_INSTALLATION,
    build_environment,
    ensure_installation,
)
from tests.clusters.servers import format_conf_options, run_standalone_cluster, wait_until
from tests.clusters.smoke_checks import BASIC_STEPS, run_command, run_smoke_test
from tests.process.process_helpers import kill_process_tree, read_stored_rows, wait_for_exit, wait_for_stderr

POPBIAS = PROJECT_INSTALLATION.bin / "popbias"


@pytest.fixture(scope="module")
def cluster_directory(tmp_path_factory):
    """The working directory of the master and the workers."""
    return tmp_path_factory.mktemp("standalone")


@pytest.fixture(scope="module")
def cluster(cluster_directory):
    """A running standalone cluster."""
    with run_standalone_cluster(cluster_directory) as standalone_cluster:
        yield standalone_cluster


@pytest.fixture
def cluster_options(cluster, dependencies_only_python):
    """The command-line options that submit to the cluster."""
    conf = {
        "spark.pyspark.python": dependencies_only_python,
        "spark.pyspark.driver.python": sys.executable,
        "spark.executor.extraJavaOptions": FAST_STARTUP_JVM_OPTION,
        "spark.ui.enabled": "false",
    }
    return ["--master", cluster.url, *format_conf_options(conf)]


def test_executors_import_package_from_bundle_zip(
    cluster_options, cluster_directory, bundle_directory, retail_log, assert_expected_results, tmp_path
):
    launcher = [PROJECT_INSTALLATION.bin / "spark-submit", *cluster_options]
    launcher += ["--py-files", bundle_directory / "popbias_spark.zip", "--conf", "spark.executor.pyspark.memory=1500m"]
    assert_expected_results(run_smoke_test(launcher, tmp_path, retail_log.directory, BASIC_STEPS))
    assert list(cluster_directory.glob("tmp/popbias-spark-*/kernels/*/*.nbc")), "the workers cached no compiled kernel"


def test_bundle_wheel_does_not_install_pyspark(bundle_directory, tmp_path):
    [wheel] = bundle_directory.glob("*.whl")
    command = [PROJECT_INSTALLATION.bin / "uv", "pip", "install", "--python", sys.executable, "--target", tmp_path]
    run_command([*command, wheel], tmp_path, build_environment())
    assert (tmp_path / "numba").exists()
    assert not (tmp_path / "pyspark").exists()
    with zipfile.ZipFile(bundle_directory / "popbias_spark.zip") as package_zip:
        assert all((tmp_path / name).exists() for name in package_zip.namelist())


def test_missing_executor_dependency_gives_one_line_error(cluster_options, retail_log, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "empty-venv"], check=True)
    command = [POPBIAS, "audit", retail_log.directory, "--out", "reports", "--quiet", *cluster_options]
    command += ["--conf", f"spark.pyspark.python={tmp_path}/empty-venv/bin/python"]
    [error_line] = run_command(command, tmp_path, build_environment(), exit_code=2).stderr.splitlines()
    assert "lacks a library" in error_line
    assert "popbias bundle" in error_line


def test_numpy_version_mismatch_gives_one_line_error(cluster_options, retail_log, tmp_path):
    # NumPy 1 needs an old Python, and the driver must have the same Python version as the executors.
    driver = ensure_installation("oldest-python")
    executor = ensure_installation("minimum")
    command = [driver.bin / "popbias", "audit", retail_log.directory, "--out", "reports", "--quiet", *cluster_options]
    command += ["--conf", f"spark.pyspark.python={executor.bin}/python"]
    command += ["--conf", f"spark.pyspark.driver.python={driver.bin}/python"]
    [error_line] = run_command(command, tmp_path, build_environment(driver), exit_code=2).stderr.splitlines()
    assert "the executors have NumPy 1." in error_line


def test_800_000_uuid_items_in_32_partitions(cluster_options, tmp_path):
    """Each partition holds a quarter of the ids, 250 MB in total, which exceeds the lowered maxResultSize."""
    rng = np.random.default_rng(0)
    n_items = 800_000
    item_ids = np.array([str(uuid.UUID(bytes=rng.bytes(16))) for _ in range(n_items)], object)
    log_directory = tmp_path / "log"
    log_directory.mkdir()
    for file_index in range(32):
        item_indices = np.arange(file_index % 4, n_items, 4)
        user_ids = rng.zipf(1.3, len(item_indices)) % 500 + 500 * file_index
        events = pd.DataFrame({"user": user_ids, "item": item_ids[item_indices]})
        events.to_parquet(log_directory / f"{file_index}.parquet")
    limits = {"spark.driver.maxResultSize": "128m", "spark.sql.files.openCostInBytes": "128m"}
    command = [POPBIAS, "audit", log_directory, "--out", "reports", "--json", "--k", 1, "--whole-rows", 0]
    command += [*cluster_options, *format_conf_options(limits)]
    row = json.loads(run_command(command, tmp_path, build_environment()).stdout)
    assert (row["n_items"], row["n_edges"]) == (n_items, 8 * n_items)


def test_audit_survives_worker_killed_during_solve(cluster, cluster_options, cluster_directory, tmp_path):
    """This test must run last, since it leaves one worker. It also covers automatic distribution of the package.

    The surviving executor reads the Delta table again with Arrow, and writes the lost blocks to a new file.
    """
    rng = np.random.default_rng(0)
    matrix = rng.random((30_000, 400)) < np.linspace(0.02, 0.4, 400)
    users, items = np.nonzero(matrix)
    events = pd.DataFrame({"user": np.char.mod("u%d", users), "item": np.char.mod("i%d", items), "part": users % 4})
    write_deltalake(tmp_path / "log", events, partition_by="part")
    command = [POPBIAS, "audit", "log", "--out", "reports", "--whole-rows", 0, "--verbose", *cluster_options]
    process = subprocess.Popen(
        list(map(str, command)),
        cwd=tmp_path,
        env=build_environment(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )

    def list_block_files():
        return list(cluster_directory.rglob("popbias-blocks-*"))

    wait_for_stderr(process, "reader: arrow, on the executors")
    with ThreadPoolExecutor() as pool:
        exit_future = pool.submit(wait_for_exit, process)
        wait_until(lambda: len(list_block_files()) >= 2, process, cluster_directory / "master.log")
        kill_process_tree(cluster.workers[0])
        exit_future.result()
    [row] = read_stored_rows(tmp_path / "reports")
    gram = matrix.T.astype(float) @ matrix
    assert (row["n_edges"], int(row["gram_frobenius_sq"])) == (matrix.sum(), np.sum(gram.astype(np.int64) ** 2))
    expected_sigmas = np.sqrt(np.linalg.eigvalsh(gram))[::-1][:20]
    assert [direction["sigma"] for direction in row["spectrum"]] == pytest.approx(expected_sigmas, rel=1e-6)
