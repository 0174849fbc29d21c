"""Other Spark versions and server binaries. Each is downloaded on first use, and cached in .clusters/."""

import hashlib
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pyspark
import pytest
from filelock import FileLock

from popbias_spark.spark.jars import resolve_maven_packages
from tests.conftest import ROOT
from tests.process.process_helpers import BIN

CACHE_DIRECTORY = ROOT / ".clusters"
# A test is too short for C2 compilation to pay off.
FAST_STARTUP_JVM_OPTION = "-XX:TieredStopAtLevel=1"
OLDEST_PYTHON = "3.11"
_TEST_REQUIREMENTS = ["pytest>=8", "hypothesis>=6.100"]
_PROJECT_REQUIREMENTS = [*_TEST_REQUIREMENTS, "--editable", str(ROOT)]


@dataclass(frozen=True)
class _EnvironmentSpec:
    """The arguments of `uv pip install`, and the Python and Java versions if the default ones are too new."""

    install_arguments: list[str]
    python_version: str | None = None
    java_version: int | None = None


# Spark supports Python 3.14 from 4.1, and Java 25 from 4.2.
_ENVIRONMENT_SPECS = {
    "minimum": _EnvironmentSpec(["--resolution", "lowest-direct", *_PROJECT_REQUIREMENTS], OLDEST_PYTHON, 17),
    # The Connect client of Spark 3.5 requires NumPy 1, which later PyArrow versions do not support.
    "3.5": _EnvironmentSpec(
        ["pyspark[connect]==3.5.7", "pyarrow<22", "setuptools", *_PROJECT_REQUIREMENTS], OLDEST_PYTHON, 17
    ),
    "4.0": _EnvironmentSpec(["pyspark[connect]==4.0.5", *_PROJECT_REQUIREMENTS], OLDEST_PYTHON, 17),
    "4.1": _EnvironmentSpec(["pyspark==4.1.4", *_PROJECT_REQUIREMENTS], java_version=17),
    "4.2": _EnvironmentSpec(["pyspark[connect]==4.2.1", *_PROJECT_REQUIREMENTS]),
    "oldest-python": _EnvironmentSpec([f"pyspark=={pyspark.__version__}", *_PROJECT_REQUIREMENTS], OLDEST_PYTHON),
    "mlflow": _EnvironmentSpec(["mlflow>=3.19"]),
    "airflow": _EnvironmentSpec(["apache-airflow-core>=3.2,<4", "apache-airflow-providers-standard"]),
}


@dataclass(frozen=True)
class Installation:
    """A virtual environment, its Spark, and the Java to run it with if the default Java is too new."""

    bin: Path
    spark_home: Path
    java_home: Path | None = None

    @property
    def spark_version(self):
        """The version in the name of the spark-core JAR."""
        return _read_jar_version(self.spark_home, "spark-core_")

    @property
    def python_version(self):
        """The major and minor version of Python, such as "3.11"."""
        return next(self.bin.parent.glob("lib/python*")).name.removeprefix("python")


# The environment that runs the tests.
PROJECT_INSTALLATION = Installation(BIN, Path(pyspark.__file__).parent)


def _read_jar_version(spark_home, prefix):
    return next(spark_home.glob(f"jars/{prefix}*.jar")).stem.rpartition("-")[2]


def ensure_cached_directory(name, cache_key, build, parent=CACHE_DIRECTORY):
    """Return the directory that `build(directory)` creates in one process, rebuilding it when `cache_key` changes."""
    directory = parent / name
    marker_file = directory / hashlib.sha256(repr(cache_key).encode()).hexdigest()
    with FileLock(parent / f"{name}.lock"):
        if not marker_file.exists():
            shutil.rmtree(directory, ignore_errors=True)
            build(directory)
            marker_file.touch()
    return directory


def _ensure_conda_package(name, version):
    """Install a package from conda-forge, and return its prefix directory."""
    command = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge", f"{name}={version}", "--prefix"]

    def install_package(directory):
        if not shutil.which("micromamba"):
            pytest.fail(f"this test needs {name} {version}. Install it, or micromamba to download it from conda-forge.")
        subprocess.run([*command, directory], check=True)

    return ensure_cached_directory(f"{name}-{version}", command, install_package)


def ensure_python(version):
    """Return the interpreter of a Python `version` such as "3.11", downloading it if the machine has none."""
    result = subprocess.run([BIN / "uv", "python", "find", "--system", "--no-project", version], capture_output=True)
    if result.returncode == 0:
        return Path(result.stdout.decode().strip())
    return _ensure_conda_package("python", version) / "bin" / "python"


def ensure_java(version):
    """Return the JAVA_HOME of the major `version`, downloading it if /usr/lib/jvm has none."""
    for release_file in sorted(Path("/usr/lib/jvm").glob("*/release")):
        if f'JAVA_VERSION="{version}.' in release_file.read_text() and (release_file.parent / "bin/java").exists():
            return release_file.parent
    return _ensure_conda_package("openjdk", version) / "lib" / "jvm"


def ensure_installation(name):
    """Return the installation with this key of `_ENVIRONMENT_SPECS`, creating it if it is missing or out of date."""
    spec = _ENVIRONMENT_SPECS[name]
    python = ensure_python(spec.python_version) if spec.python_version else Path(sys.executable).resolve()

    def create_environment(directory):
        subprocess.run([BIN / "uv", "venv", "--quiet", "--python", python, directory], check=True)
        install_command = [BIN / "uv", "pip", "install", "--quiet", "--python", directory, *spec.install_arguments]
        subprocess.run(install_command, check=True)

    project_dependencies = (ROOT / "pyproject.toml").read_text().partition("[project.scripts]")[0]
    cache_key = (spec.install_arguments, python, project_dependencies)
    directory = ensure_cached_directory(name, cache_key, create_environment)
    spark_home = next(directory.glob("lib/*/site-packages")) / "pyspark"
    java_home = ensure_java(spec.java_version) if spec.java_version else None
    return Installation(directory / "bin", spark_home, java_home)


def ensure_jars(*packages):
    """Return the JARs of the Maven `packages` and of their transitive dependencies."""

    def download_jars(directory):
        directory.mkdir()
        with resolve_maven_packages(packages, CACHE_DIRECTORY, {}) as jars:
            for jar in jars:
                shutil.move(jar, directory)

    artifact = packages[0].split(":")[1]
    return sorted(ensure_cached_directory(artifact, packages, download_jars).glob("*.jar"))


def ensure_hadoop_jars(artifact, *extra_packages):
    """Return the JARs of a Hadoop `artifact`, at the version of the Hadoop client in the project's Spark."""
    version = _read_jar_version(PROJECT_INSTALLATION.spark_home, "hadoop-client-api-")
    return ensure_jars(f"org.apache.hadoop:{artifact}:{version}", *extra_packages)


def ensure_seaweedfs():
    """Return SeaweedFS's `weed` executable, downloading it if it is not on the PATH."""
    return Path(shutil.which("weed") or _ensure_conda_package("seaweedfs", 4) / "bin" / "weed")


def build_environment(installation=PROJECT_INSTALLATION, **overrides):
    """Build the environment variables of a shell with `installation` activated. Spark listens only on loopback."""
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith(("SPARK_", "PYSPARK_", "AWS_"))
    }
    environment |= {
        "PATH": f"{installation.bin}{os.pathsep}{os.environ['PATH']}",
        "SPARK_LOCAL_IP": "127.0.0.1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "SPARK_SUBMIT_OPTS": FAST_STARTUP_JVM_OPTION,
    }
    if installation.java_home:
        environment["JAVA_HOME"] = str(installation.java_home)
    return environment | {key: str(value) for key, value in overrides.items()}
