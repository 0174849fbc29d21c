"""Detect the installed Spark release, and map it to a compatible Delta release."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import pyspark

from popbias_spark.errors import SettingsError

# For each Spark minor version: Delta's artifact id without the Scala suffix, and the Delta version it was tested with.
_DELTA_BY_SPARK_VERSION = {
    (3, 5): ("delta-spark", "3.3.2"),
    (4, 0): ("delta-spark", "4.0.1"),
    (4, 1): ("delta-spark_4.1", "4.4.1"),
    (4, 2): ("delta-spark_4.2", "4.4.1"),
    (4, 3): ("delta-spark_4.3", "4.5.0"),
}


@dataclass(frozen=True)
class SparkRelease:
    """A Spark version, and the Scala version of its build if that is known."""

    version: str
    scala_version: str | None = None

    @property
    def version_info(self) -> tuple[int, ...]:
        """The major, minor and patch numbers, as far as `version` has them."""
        return tuple(map(int, re.findall(r"\d+", self.version)[:3]))

    @property
    def minimum_java_version(self) -> int:
        """The oldest Java that this Spark runs on."""
        return 8 if self.version_info < (4,) else 17

    @property
    def maximum_java_version(self) -> int | None:
        """The newest Java that this Spark runs on, or None if no later one is known to fail."""
        if self.version_info < (4,):
            return 20  # its Arrow needs a DirectByteBuffer constructor that Java 21 removed
        return 22 if self.version_info < (4, 2) else None  # Hadoop calls Subject.getSubject, which Java 23 disabled

    @property
    def delta_coordinates(self) -> str:
        """The Maven coordinates of the matching Delta. Raises `SettingsError` for an unsupported Spark version."""
        if self.version_info[:2] not in _DELTA_BY_SPARK_VERSION:
            supported_versions = ", ".join(f"{major}.{minor}" for major, minor in _DELTA_BY_SPARK_VERSION)
            raise SettingsError(
                f"no Delta version is known for Spark {self.version}. Use one of Spark {supported_versions}, or set"
                " POPBIAS_JARS to a directory with the JARs of a compatible Delta (and run `bundle` without --spark)."
            )
        artifact, delta_version = _DELTA_BY_SPARK_VERSION[self.version_info[0], self.version_info[1]]
        if (3, 5, 0) <= self.version_info < (3, 5, 3):  # later Delta versions call APIs that Spark 3.5.3 added
            delta_version = "3.2.0"
        scala_version = self.scala_version or ("2.12" if self.version_info < (4,) else "2.13")
        return f"io.delta:{artifact}_{scala_version}:{delta_version}"


def detect_spark_release() -> SparkRelease:
    """Return the release of the Spark in SPARK_HOME, or that of pyspark if SPARK_HOME has none."""
    spark_home = os.environ.get("SPARK_HOME")
    core_jars = sorted(Path(spark_home, "jars").glob("spark-core_*.jar")) if spark_home else []
    if not core_jars:
        return SparkRelease(pyspark.__version__)
    scala_version, _, version = core_jars[0].stem.removeprefix("spark-core_").partition("-")
    return SparkRelease(version, scala_version)


def require_matching_spark() -> None:
    """Check SPARK_HOME before pyspark starts a JVM from it.

    Raises:
        SettingsError: SPARK_HOME has no Spark installation, or one whose minor version differs from pyspark's.
    """
    spark_home = os.environ.get("SPARK_HOME")
    release = detect_spark_release()
    if spark_home is not None and not Path(spark_home, "bin", "spark-submit").exists():
        raise SettingsError(f"SPARK_HOME is {spark_home!r}, which has no bin/spark-submit. Correct it, or unset it.")
    if release.version_info[:2] != SparkRelease(pyspark.__version__).version_info[:2]:
        raise SettingsError(
            f"SPARK_HOME contains Spark {release.version}, but this Python has pyspark {pyspark.__version__}. Unset"
            f" SPARK_HOME, run its spark-submit, or install pyspark=={'.'.join(map(str, release.version_info))}."
        )
