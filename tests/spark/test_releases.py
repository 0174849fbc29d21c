"""The checks and estimates that are made before Spark starts."""

import json
import socket
import subprocess
import sys

import pytest

from popbias_spark.errors import SettingsError
from popbias_spark.spark import connect_session
from popbias_spark.spark.available_memory import estimate_worker_memory_bytes
from popbias_spark.spark.jvm import require_java
from popbias_spark.spark.releases import SparkRelease, require_matching_spark
from popbias_spark.spark.scratch_directories import create_scratch_directories

SCRATCH_OWNER_SCRIPT = """
import sys
from popbias_spark.spark.scratch_directories import create_scratch_directories

print(create_scratch_directories(sys.argv[1]), flush=True)
input()
"""


@pytest.mark.parametrize(
    ("release", "artifact"),
    [
        (SparkRelease("3.5.1"), "delta-spark_2.12:3.2.0"),
        (SparkRelease("3.5"), "delta-spark_2.12:3.3.2"),
        (SparkRelease("3.5.6-vendor-1", "2.13"), "delta-spark_2.13:3.3.2"),
        (SparkRelease("4.0.1"), "delta-spark_2.13:4.0.1"),
        (SparkRelease("4.1.1"), "delta-spark_4.1_2.13:4.4.1"),
        (SparkRelease("4.2.1"), "delta-spark_4.2_2.13:4.4.1"),
        (SparkRelease("4.3.0"), "delta-spark_4.3_2.13:4.5.0"),
    ],
)
def test_delta_coordinates_match_spark_version(release, artifact):
    assert release.delta_coordinates == f"io.delta:{artifact}"


@pytest.mark.parametrize("version", ["3.4.4", "5", "newest"])
def test_unsupported_spark_version_is_rejected(version):
    with pytest.raises(SettingsError, match=r"one of Spark 3\.5, 4\.0, 4\.1, 4\.2, 4\.3"):
        _ = SparkRelease(version).delta_coordinates


@pytest.mark.parametrize(
    ("spark_version", "supported", "unsupported"),
    [("3.5.7", [8, 11, 17], [21, 25]), ("4.0.5", [17, 21], [11, 25]), ("4.1.4", [17, 21], [25]), ("4.2.1", [25], [11])],
)
def test_java_version_must_suit_spark(tmp_path, monkeypatch, spark_version, supported, unsupported):
    java = tmp_path / "bin" / "java"
    java.parent.mkdir()
    java.write_text('#!/bin/sh\necho "openjdk version \\"$JAVA_VERSION.0.1\\"" >&2\n')
    java.chmod(0o755)
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    monkeypatch.setattr("popbias_spark.spark.jvm.detect_spark_release", lambda: SparkRelease(spark_version))
    for java_version in supported:
        monkeypatch.setenv("JAVA_VERSION", str(java_version))
        require_java()
    for java_version in unsupported:
        monkeypatch.setenv("JAVA_VERSION", str(java_version))
        with pytest.raises(SettingsError, match=f"Java {java_version}.*JAVA_HOME"):
            require_java()


def test_empty_or_mismatched_spark_home_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_HOME", str(tmp_path))
    with pytest.raises(SettingsError, match="has no bin/spark-submit"):
        require_matching_spark()
    for file in ("bin/spark-submit", "jars/spark-core_2.12-3.4.1.jar"):
        (tmp_path / file).parent.mkdir()
        (tmp_path / file).touch()
    with pytest.raises(SettingsError, match=r"pyspark==3\.4\.1"):
        require_matching_spark()


@pytest.mark.parametrize(
    ("settings", "expected_mib"),
    [
        ({"master": "spark://m", "executor.memory": "16g"}, 2048),  # the executor uses all 8 cores
        ({"master": "yarn", "executor.memory": "20G", "executor.cores": "2"}, 1024),
        ({"master": "yarn", "executor.cores": "1"}, 384),
        ({"master": "k8s://m", "executor.memory": "10gb", "executor.cores": "4"}, 1024),
        ({"executor.memoryOverhead": "6144", "executor.cores": "4", "task.cpus": "2"}, 3072),
        ({"executor.memoryOverhead": "9g", "executor.pyspark.memory": "8g", "executor.cores": "4"}, 1024),
    ],
)
def test_worker_memory_is_share_of_non_heap_memory(settings, expected_mib):
    conf = {f"spark.{key}": value for key, value in settings.items()}
    assert estimate_worker_memory_bytes(conf.get, executor_cores=8) == expected_mib * 2**20


def test_scratch_directory_is_removed_only_after_its_process_exits(tmp_path):
    unrelated_directory = tmp_path / "unrelated"
    unrelated_directory.mkdir()
    owner_command = [sys.executable, "-c", SCRATCH_OWNER_SCRIPT, tmp_path]
    with subprocess.Popen(owner_command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner_directory = tmp_path / owner.stdout.readline().decode().strip()
        (owner_directory / "block").touch()
        live_directory = tmp_path / create_scratch_directories(str(tmp_path))
        assert (owner_directory / "block").exists()
        owner.kill()
    create_scratch_directories(str(tmp_path))
    assert not owner_directory.exists()
    assert live_directory.exists()
    assert unrelated_directory.exists()


def test_connect_timeout_error_redacts_token(monkeypatch):
    monkeypatch.setattr(connect_session, "_CONNECT_TIMEOUT_SECONDS", 0.1)
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        url = f"sc://127.0.0.1:{non_listening_socket.getsockname()[1]}/;token=secret-value"
        with pytest.raises(
            SettingsError, match=r"no Spark Connect server responded .* timeout of 0\.1 s"
        ) as error_info:
            connect_session.create_connect_session(url, {})
    assert "secret-value" not in str(error_info.value)


def test_outcome_file_is_written_for_usage_error(command, tmp_path):
    outcome_file = tmp_path / "outcome.json"
    assert command("audit", "log", "--outcome", outcome_file).code == 2
    outcome = json.loads(outcome_file.read_text())
    assert (outcome["outcome"], outcome["exit_code"]) == ("refused", 2)
    assert outcome["error"].startswith("--out")
    command("audit", "log", "--outcome", tmp_path).assert_error(2, "--outcome", "cannot be written")
