"""The choice of Delta's JARs for a bundle."""

import pytest

from popbias_spark.pipelines.bundle import build_bundle

SPARK_3_JAR = "io.delta_delta-spark_2.12-3.3.2.jar"
SPARK_4_JAR = "delta-spark_2.13-4.0.1.jar"


@pytest.mark.parametrize(
    ("spark_version", "expected"), [(None, SPARK_4_JAR), ("4.0", SPARK_4_JAR), ("3.5.6", SPARK_3_JAR)]
)
def test_bundle_uses_configured_jars_only_for_their_spark(tmp_path, monkeypatch, spark_version, expected):
    for jar in (tmp_path / "jars" / SPARK_4_JAR, tmp_path / "popbias-spark/delta-spark_2.12-3.3.2" / SPARK_3_JAR):
        jar.parent.mkdir(parents=True)
        jar.touch()
    monkeypatch.setenv("POPBIAS_JARS", str(tmp_path / "jars"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    bundle = build_bundle(tmp_path / "bundle", spark_version, with_environment=False)
    assert [jar.name for jar in bundle.jars] == [expected]
