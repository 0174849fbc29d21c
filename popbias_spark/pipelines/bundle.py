"""Build cluster deployment files from the local installation, so that the cluster runs exactly the tested versions."""

import base64
import hashlib
import re
import shlex
import shutil
import sys
import sysconfig
import tarfile
import tempfile
import venv
from dataclasses import dataclass
from importlib.metadata import Distribution, distribution
from pathlib import Path

from packaging.requirements import Requirement

from popbias_spark import __version__
from popbias_spark.errors import SettingsError
from popbias_spark.spark.executor_packaging import build_zip_archive, read_package_files
from popbias_spark.spark.jars import ensure_delta_jars
from popbias_spark.spark.releases import SparkRelease
from popbias_spark.stage_timer import progress_logger


@dataclass(frozen=True)
class Bundle:
    """The paths of the files that `build_bundle` wrote."""

    job: Path
    zip: Path
    wheel: Path
    jars: list[Path]
    environment: Path | None


def build_bundle(output_directory: Path, spark_version: str | None, with_environment: bool) -> Bundle:
    """Write the job script, the package as a zip and as a wheel, and Delta's JARs.

    Args:
        output_directory: The directory to write to. It is created if it is missing.
        spark_version: The cluster's Spark version, which selects the Delta version. Default: the installed Spark's.
        with_environment: Whether to also archive a virtual environment with the package's dependencies.

    Returns:
        The paths of the written files.

    Raises:
        SettingsError: `spark_version` is unsupported, Delta cannot be downloaded, or a file cannot be written.
    """
    delta_jars = ensure_delta_jars({}, SparkRelease(spark_version).delta_coordinates if spark_version else None)
    package_files = read_package_files()
    jar_directory = output_directory / "jars"
    bundle = Bundle(
        job=output_directory / "job.py",
        zip=output_directory / "popbias_spark.zip",
        wheel=output_directory / f"popbias_spark-{__version__}-py3-none-any.whl",
        jars=[jar_directory / jar.name for jar in delta_jars],
        environment=output_directory / "environment.tar.gz" if with_environment else None,
    )
    try:
        jar_directory.mkdir(parents=True, exist_ok=True)
        for stale_jar in jar_directory.glob("io.*.jar"):  # an earlier bundle may have targeted another Spark version
            stale_jar.unlink()
        for source, destination in zip(delta_jars, bundle.jars, strict=True):
            shutil.copyfile(source, destination)
        bundle.job.write_bytes(package_files["popbias_spark/__main__.py"])
        bundle.zip.write_bytes(build_zip_archive(package_files))
        bundle.wheel.write_bytes(build_zip_archive(_add_wheel_metadata(package_files)))
        if bundle.environment:
            _pack_environment(bundle.environment)
    except OSError as error:
        raise SettingsError(
            f"the output directory {output_directory} cannot be written: {error.strerror}. Specify another directory."
        ) from None
    return bundle


def format_submit_command(bundle: Bundle) -> str:
    """Format the spark-submit command that runs `bundle`, with the placeholders MASTER, LOG and REPORTS."""
    command = ["spark-submit", "--master", "MASTER"]
    command += ["--jars", ",".join(map(str, bundle.jars)), "--py-files", str(bundle.zip)]
    if bundle.environment:
        command += ["--archives", f"{bundle.environment}#environment"]
        command += ["--conf", "spark.pyspark.python=./environment/bin/python"]
        command += ["--conf", f"spark.pyspark.driver.python={sys.executable}"]
    return shlex.join([*command, str(bundle.job), "audit", "LOG", "--out", "REPORTS"])


def _add_wheel_metadata(package_files: dict[str, bytes]) -> dict[str, bytes]:
    """Return `package_files` plus a dist-info directory that omits the pyspark requirement.

    On most platforms pip cannot detect the preinstalled pyspark, and would install a second one that shadows it.
    """
    installed_package = distribution("popbias-spark")
    dist_info = f"popbias_spark-{__version__}.dist-info"
    wheel_files = dict(package_files)
    for name in ("METADATA", "WHEEL", "entry_points.txt"):
        text = installed_package.read_text(name) or ""
        wheel_files[f"{dist_info}/{name}"] = re.sub(r"(?m)^Requires-Dist: pyspark.*\n", "", text).encode()
    record_lines = [_format_record_line(name, content) for name, content in wheel_files.items()]
    wheel_files[f"{dist_info}/RECORD"] = "\n".join([*record_lines, f"{dist_info}/RECORD,,"]).encode()
    return wheel_files


def _format_record_line(name: str, content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
    return f"{name},sha256={digest},{len(content)}"


def _pack_environment(archive_path: Path) -> None:
    """Archive a virtual environment with the package's dependencies.

    Its interpreter is a symbolic link, so every node needs Python at the same path as this machine.
    """
    progress_logger.info("bundle: packing the dependencies, for nodes that have %s", Path(sys.executable).resolve())
    with tempfile.TemporaryDirectory() as empty_venv, tarfile.open(archive_path, "w:gz", compresslevel=1) as archive:
        venv.create(empty_venv, symlinks=True)
        archive.add(empty_venv, ".")
        site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": "."}))
        archive.dereference = True
        for dependency in _find_dependencies().values():
            for file in dependency.files or []:
                source = Path(str(file.locate()))
                if ".." in file.parts or "tests" in file.parts[:-1] or not source.is_file():
                    continue
                archive.add(source, str(site_packages / file))


def _find_dependencies() -> dict[str, Distribution]:
    """Find the package's installed direct and transitive dependencies, except pyspark."""
    dependencies: dict[str, Distribution] = {}
    pending_requirements = list(distribution("popbias-spark").requires or [])
    while pending_requirements:
        requirement = Requirement(pending_requirements.pop())
        if requirement.name == "pyspark" or (requirement.marker and not requirement.marker.evaluate({"extra": ""})):
            continue
        dependency = distribution(requirement.name)
        if dependency.name not in dependencies:
            dependencies[dependency.name] = dependency
            pending_requirements += dependency.requires or []
    return dependencies
