"""Spark start-up in a new process: spark-submit, site settings, Java, and the download of Delta."""

import json
import math
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pytest

from popbias_spark.spark.jars import get_delta_coordinates
from tests.conftest import ROOT
from tests.process.process_helpers import read_stored_rows, start_process, wait_for_exit

pytestmark = pytest.mark.process


def test_spark_submit_adds_delta_and_preserves_site_settings(log, tmp_path, assert_same_report):
    (tmp_path / "spark-defaults.conf").write_text(f"spark.master local[2]\nspark.local.dir {tmp_path}/scratch\n")
    config_file = tmp_path / "audit.toml"
    config_file.write_text(f'log = "{log}"\nout = "{tmp_path}/reports"\n')
    outcome_file = tmp_path / "outcome"
    command = [ROOT / "conf" / "nightly.sh", "2026-01-20", "--json", "--outcome", outcome_file]
    variables = {"SPARK_CONF_DIR": str(tmp_path), "POPBIAS_CONFIG": str(config_file)}

    stdout, _ = wait_for_exit(start_process(*command, **variables), exit_code=2)
    assert "no cluster is configured" in stdout
    assert json.loads(outcome_file.read_text())["outcome"] == "refused"

    stdout, _ = wait_for_exit(start_process(*command, **variables, POPBIAS_MASTER="local[2]"))
    assert_same_report(json.loads(stdout.splitlines()[-1]))
    assert json.loads(outcome_file.read_text())["exit_code"] == 0
    assert len(read_stored_rows(tmp_path / "reports")) == 1
    assert list((tmp_path / "scratch").iterdir()) == []


def test_audit_in_tasks_with_io_encryption(tmp_path):
    """The item index must exceed a pickle frame of 64 KB, so that its arrays are written as separate buffers."""
    item_count = 20_000
    items = np.tile(np.arange(item_count), 3)
    pd.DataFrame({"user": np.arange(len(items)) // item_count, "item": items}).to_parquet(tmp_path / "log.parquet")
    options = ["--out", tmp_path / "reports", "--json", "--whole-rows", 0, "--conf=spark.io.encryption.enabled=true"]
    stdout, _ = wait_for_exit(start_process("popbias", "audit", tmp_path / "log.parquet", *options))
    report = json.loads(stdout)
    assert int(report["butterflies"]) == math.comb(3, 2) * math.comb(item_count, 2)
    assert report["sigma_1"] == pytest.approx(math.sqrt(3 * item_count))


def test_missing_java_gives_one_line_error(log, tmp_path):
    process = start_process("popbias", "audit", log, "--out", tmp_path / "reports", JAVA_HOME=str(tmp_path))
    stdout, stderr = wait_for_exit(process, exit_code=2)
    assert stdout == ""
    assert len(stderr.splitlines()) == 1
    assert "Java 17" in stderr


def publish_stub_jar(repository, coordinates):
    """Add a JAR that holds only an empty note.txt to the Maven repository in the directory `repository`."""
    group, artifact, version = coordinates.split(":")
    directory = repository.joinpath(*group.split("."), artifact, version)
    directory.mkdir(parents=True)
    elements = f"<groupId>{group}</groupId><artifactId>{artifact}</artifactId><version>{version}</version>"
    pom = f"<project><modelVersion>4.0.0</modelVersion>{elements}</project>"
    (directory / f"{artifact}-{version}.pom").write_text(pom)
    with zipfile.ZipFile(directory / f"{artifact}-{version}.jar", "w") as jar:
        jar.writestr("note.txt", "")


@pytest.fixture
def mirror_url(tmp_path):
    """The URL of a local Maven repository with stubs of Delta and of a user's package."""
    for coordinates in (get_delta_coordinates(), "example.team:custom:1.0"):
        publish_stub_jar(tmp_path / "mirror", coordinates)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "mirror")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_delta_is_downloaded_from_maven_mirror_once_and_cached(tmp_path, mirror_url):
    settings_file = tmp_path / ".m2" / "settings.xml"
    settings_file.parent.mkdir()
    settings_file.write_text(
        f"<settings><mirrors><mirror><mirrorOf>*</mirrorOf><url>{mirror_url}</url></mirror></mirrors></settings>"
    )
    script = "from popbias_spark.spark.jars import ensure_delta_jars; print(*ensure_delta_jars({}))"
    start_download = partial(
        start_process, "python", "-c", script, HOME=str(tmp_path), XDG_CACHE_HOME="", POPBIAS_JARS=""
    )
    first_stdout, _ = wait_for_exit(start_download())
    with zipfile.ZipFile(first_stdout.strip()) as jar:
        assert jar.namelist() == ["note.txt"]

    settings_file.write_text(settings_file.read_text().replace(mirror_url, f"{mirror_url}missing/"))
    second_stdout, _ = wait_for_exit(start_download())
    assert second_stdout == first_stdout

    _, stderr = wait_for_exit(start_download(POPBIAS_JARS=str(tmp_path / "empty")), exit_code=1)
    assert "Set DEFAULT_ARTIFACT_REPOSITORY" in stderr


def test_user_packages_and_extensions_are_preserved(tmp_path, mirror_url):
    (tmp_path / "spark-defaults.conf").write_text(
        "spark.jars.packages example.team:custom:1.0\n"
        f"spark.jars.ivy {tmp_path}/ivy\n"
        "spark.sql.extensions example.Custom\n"
        "spark.driver.extraJavaOptions -XX:+UseG1GC\n"
    )
    script = (
        "import os, popbias_spark; spark = popbias_spark.start_spark();"
        " assert not {'PYSPARK_PYTHON', 'SPARK_SUBMIT_OPTS', 'SPARK_DRIVER_MEMORY'} & set(os.environ);"
        f" spark.range(1).write.format('delta').save('{tmp_path}/table');"
        " print(spark.conf.get('spark.sql.extensions'), spark.conf.get('spark.jars'))"
    )
    variables = {"SPARK_CONF_DIR": str(tmp_path), "DEFAULT_ARTIFACT_REPOSITORY": mirror_url}
    stdout, _ = wait_for_exit(start_process("python", "-c", script, working_directory=tmp_path, **variables))
    assert stdout.startswith("example.Custom,io.delta.sql.DeltaSparkSessionExtension ")
    assert "example.team_custom-1.0.jar" in stdout
    assert not (tmp_path / "spark-warehouse").exists()
