"""Download and cache Delta's JARs."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

from filelock import FileLock
from pyspark.find_spark_home import _find_spark_home

from popbias_spark.cache_directories import get_user_cache_directory, get_writable_cache_directory
from popbias_spark.errors import SettingsError
from popbias_spark.spark.releases import detect_spark_release
from popbias_spark.stage_timer import progress_logger

# Delta's POM also depends on older versions of libraries that Spark ships. Only JARs with these prefixes are needed.
_DELTA_JAR_PREFIXES = ("io.delta_", "io.unitycatalog_")


def get_delta_coordinates() -> str:
    """Return the Maven coordinates of the Delta version that matches the installed Spark."""
    return detect_spark_release().delta_coordinates


def ensure_delta_jars(conf: Mapping[str, str], coordinates: str | None = None) -> list[Path]:
    """Return Delta's JARs, downloading them on the first call. Later calls need no network.

    They are stored in the directory in POPBIAS_JARS if that is set, and otherwise in the cache directory.

    Args:
        conf: Spark settings. The spark.jars.* keys configure the download.
        coordinates: Delta's Maven coordinates. POPBIAS_JARS is then used only if it has that Delta. Default: any
            Delta in POPBIAS_JARS, or else the one that matches the installed Spark.

    Returns:
        The absolute paths of the JARs, sorted.

    Raises:
        SettingsError: The installed Spark version is unsupported, or the download fails.
    """
    directory = _choose_jar_directory(coordinates)
    if not _has_delta_jar(directory):
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{directory}.lock"):
            if not _has_delta_jar(directory):
                _download_delta(coordinates or get_delta_coordinates(), directory, conf)
    return sorted(directory.resolve().glob("*.jar"))


def find_maven_mirror(settings_path: Path) -> str | None:
    """Return the URL of the Maven Central mirror in a Maven settings.xml, if any. Spark does not read that file."""
    if not os.access(settings_path, os.R_OK):
        return None
    for mirror in ElementTree.parse(settings_path).iterfind("{*}mirrors/{*}mirror"):
        patterns = {pattern.strip() for pattern in mirror.findtext("{*}mirrorOf", "").split(",")}
        if patterns & {"central", "*", "external:*"} and "!central" not in patterns:
            return mirror.findtext("{*}url", "").strip()
    return None


@contextmanager
def resolve_maven_packages(
    packages: Sequence[str], parent_directory: Path, conf: Mapping[str, str]
) -> Iterator[list[Path]]:
    """Download Maven packages and their transitive dependencies with `spark-submit --packages`.

    Args:
        packages: Maven coordinates.
        parent_directory: The directory in which the temporary Ivy cache is created.
        conf: Spark settings. The spark.jars.* keys are passed to spark-submit.

    Yields:
        The paths of the JARs. They are deleted when the context exits, unless `conf` sets spark.jars.ivy.

    Raises:
        SettingsError: The download fails.
    """
    environment = {**os.environ, "PYSPARK_DRIVER_PYTHON": sys.executable}
    mirror_url = find_maven_mirror(Path.home() / ".m2" / "settings.xml")
    if mirror_url:
        environment.setdefault("DEFAULT_ARTIFACT_REPOSITORY", mirror_url)
    with tempfile.TemporaryDirectory(dir=parent_directory) as temporary_directory:
        # spark-submit adds the resolved JARs to the script's PYTHONPATH.
        script = Path(temporary_directory, "print_python_path.py")
        script.write_text("import os; print(os.environ['PYTHONPATH'])")
        options = {key: value for key, value in conf.items() if key.startswith("spark.jars.")}
        options.setdefault("spark.jars.ivy", str(Path(temporary_directory, "ivy").resolve()))
        command = [str(Path(_find_spark_home(), "bin", "spark-submit")), "--master", "local"]
        command += [f"--conf={key}={value}" for key, value in options.items()]
        command += ["--packages", ",".join(packages), str(script)]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        if result.returncode:
            repository = environment.get("DEFAULT_ARTIFACT_REPOSITORY", "Maven Central")
            raise SettingsError(
                f"could not download {', '.join(packages)} from {repository}. Set DEFAULT_ARTIFACT_REPOSITORY to a"
                " Maven mirror, or POPBIAS_JARS to a directory of previously downloaded JARs."
            )
        resolved_names = {Path(entry).name for entry in result.stdout.splitlines()[-1].split(os.pathsep)}
        ivy_jars = sorted(Path(options["spark.jars.ivy"], "jars").iterdir())
        yield [jar for jar in ivy_jars if jar.name in resolved_names]


def _choose_jar_directory(coordinates: str | None) -> Path:
    configured_directory = os.environ.get("POPBIAS_JARS")
    if configured_directory and not coordinates:
        return Path(configured_directory)
    name = (coordinates or get_delta_coordinates()).partition(":")[2].replace(":", "-")
    if configured_directory:
        if any(Path(configured_directory).glob(f"*{name}.jar")):
            return Path(configured_directory)
        progress_logger.warning("POPBIAS_JARS has no %s.jar, so its JARs are not used.", name)
    user_directory = get_user_cache_directory() / name  # usable even when it is read-only
    return user_directory if _has_delta_jar(user_directory) else get_writable_cache_directory() / name


def _has_delta_jar(directory: Path) -> bool:
    return os.access(directory, os.R_OK) and any(directory.glob("*delta-spark*.jar"))


def _download_delta(coordinates: str, directory: Path, conf: Mapping[str, str]) -> None:
    progress_logger.info("start: downloading %s (first run only)", coordinates)
    with resolve_maven_packages([coordinates], directory.parent, conf) as jars:
        directory.mkdir(exist_ok=True)
        # Delta's main JAR is copied last, because its presence marks the download as complete.
        for jar in sorted(jars, key=lambda jar: "delta-spark" in jar.name):
            if jar.name.startswith(_DELTA_JAR_PREFIXES):
                temporary_path = directory / "download.tmp"
                shutil.copy(jar, temporary_path)
                temporary_path.replace(directory / jar.name)
