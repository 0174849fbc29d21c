"""Locate Java, start and stop the embedded JVM, and make calls to the driver's JVM that need no session."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from py4j.java_gateway import JavaGateway
from py4j.protocol import Py4JError
from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkException, PySparkRuntimeError
from pyspark.find_spark_home import _find_spark_home
from pyspark.java_gateway import launch_gateway

from popbias_spark.errors import SettingsError
from popbias_spark.spark.available_memory import get_machine_memory_bytes
from popbias_spark.spark.releases import detect_spark_release
from popbias_spark.spark.scratch_directories import create_scratch_directories
from popbias_spark.spark.sql_utils import summarise_spark_error

# Raise the tier 4 thresholds: an audit is too short for C2 compilation to pay off, except on the hottest code.
JVM_OPTIONS = (
    "-XX:+IgnoreUnrecognizedVMOptions",
    "-XX:+UseTransparentHugePages",
    "-XX:Tier4InvocationThreshold=50000",
    "-XX:Tier4MinInvocationThreshold=20000",
    "-XX:Tier4CompileThreshold=150000",
    "-XX:Tier4BackEdgeThreshold=200000",
)
# First-touch page faults cost more than a garbage collection does, so the young generation is small.
_YOUNG_GENERATION_MIB_PER_CORE = 128
_JVM_OPTION_VARIABLES = ("PYSPARK_SUBMIT_ARGS", "JAVA_TOOL_OPTIONS", "_JAVA_OPTIONS", "JDK_JAVA_OPTIONS")


def get_class_archive_path() -> Path:
    """Return the path of the class data sharing archive from `popbias prepare`. The JVM ignores a stale archive."""
    return Path(sys.prefix, "share", "popbias-spark", "classes.jsa")


def has_site_settings() -> bool:
    """Return whether a Spark conf directory exists, or an environment variable sets Spark or JVM options."""
    conf_directory = os.environ.get("SPARK_CONF_DIR") or Path(_find_spark_home(), "conf")
    return Path(conf_directory).exists() or any(map(os.environ.get, _JVM_OPTION_VARIABLES))


def require_java() -> None:
    """Check the Java under JAVA_HOME, or on the PATH if that is unset.

    Raises:
        SettingsError: Java is missing, or too old or too new for the installed Spark.
    """
    java_home = os.environ.get("JAVA_HOME")
    java = shutil.which("java", path=str(Path(java_home, "bin")) if java_home else None)
    banner = subprocess.run([java, "-version"], capture_output=True, text=True).stderr if java else ""
    match = re.search(r'version "(?:1\.)?(\d+)', banner)
    version = int(match[1]) if match else 0
    release = detect_spark_release()
    if version < release.minimum_java_version:
        search_location = "under JAVA_HOME" if java_home else "on the PATH"
        actual_version = f"Java {version}" if version else f"none {search_location}"
        raise SettingsError(
            f"Spark needs Java {release.minimum_java_version} or later, but found {actual_version}. Install it, or set"
            " JAVA_HOME."
        )
    if release.maximum_java_version and version > release.maximum_java_version:
        raise SettingsError(
            f"Spark {release.version} does not run on Java {version}. Set JAVA_HOME to Java 17, or upgrade to Spark 4.2"
            " or later."
        )


@contextmanager
def override_environment(**variables: str) -> Iterator[None]:
    """Set environment variables inside the context. pyspark reads some start-up options only from `os.environ`."""
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def launch_jvm(conf: dict[str, str], jars: list[Path], verbose: bool) -> JavaGateway:
    """Start the embedded JVM.

    Args:
        conf: Spark settings.
        jars: JARs to append to the class path.
        verbose: Whether to write Spark's log to stderr. The log can contain input rows, so otherwise it goes to an
            unlinked temporary file, which disappears with the process.

    Returns:
        The Py4J gateway to the JVM.

    Raises:
        SettingsError: The JVM exits during start-up.
    """
    with override_environment(**_build_launch_environment(conf, jars)), tempfile.TemporaryFile("w+") as log_file:
        output = sys.stderr if verbose else log_file
        existing_children = psutil.Process().children()
        try:
            return launch_gateway(SparkConf(False).setAll(list(conf.items())), {"stdout": output, "stderr": output})
        except PySparkRuntimeError:
            log_file.seek(0)
            first_error = next((line.strip() for line in log_file if re.search("Error|Exception|Invalid", line)), "")
            raise SettingsError(f"Spark did not start. {first_error} --verbose shows its log.") from None
        except KeyboardInterrupt:
            _kill_starting_jvm(set(psutil.Process().children()).difference(existing_children))
            raise


def _build_launch_environment(conf: dict[str, str], jars: list[Path]) -> dict[str, str]:
    """Express the JVM defaults as environment variables, over which any user setting takes precedence."""
    user_options = os.environ.get("SPARK_SUBMIT_OPTS", "")
    user_heap_size = os.environ.get("SPARK_DRIVER_MEMORY")
    # Most of the work runs in Python, and Spark spills its cache to disk, so the heap is a small share of memory.
    heap_mib = max(1024, get_machine_memory_bytes() // 8 // 2**20)

    options = list(JVM_OPTIONS)
    archive_path = get_class_archive_path()
    if archive_path.exists():
        options.append(f'"-XX:SharedArchiveFile={archive_path}"')
    # The JVM does not start if two garbage collectors are selected.
    if "GC" not in " ".join([user_options, *conf.values()]) and not has_site_settings():
        options.append("-XX:+UseParallelGC")
        if not user_heap_size and "spark.driver.memory" not in conf:
            young_generation_mib = min(heap_mib // 3, _YOUNG_GENERATION_MIB_PER_CORE * (os.cpu_count() or 1))
            options.append(f"-XX:MaxNewSize={young_generation_mib}m")

    classpath = [*filter(None, [os.environ.get("SPARK_DIST_CLASSPATH")]), *map(str, jars)]
    environment = {
        "SPARK_DRIVER_MEMORY": user_heap_size or f"{heap_mib}m",
        "SPARK_DIST_CLASSPATH": os.pathsep.join(classpath),
        "SPARK_SUBMIT_OPTS": " ".join([*options, user_options]),
    }
    local_directories = os.environ.get("SPARK_LOCAL_DIRS")  # takes precedence over spark.local.dir
    if local_directories:
        environment["SPARK_LOCAL_DIRS"] = create_scratch_directories(local_directories)
    return environment


def _kill_starting_jvm(children: set[psutil.Process]) -> None:
    """Kill a JVM that Python has not connected to yet. It ignores SIGINT, and would outlive this process."""
    for child in children:
        with suppress(psutil.Error):
            if "_PYSPARK_DRIVER_CONN_INFO_PATH" in child.environ():
                for process in [child, *child.children(recursive=True)]:
                    process.kill()


def stop_jvm() -> None:
    """Close the embedded JVM's stdin and wait for it to exit. No session can start in this process afterwards."""
    gateway: Any = SparkContext._gateway
    gateway.proc.communicate()


def has_jvm_exited() -> bool:
    """Return whether a JVM was started and no longer responds."""
    if SparkContext._gateway is None:
        return False
    try:
        get_jvm_view().java.lang.System.nanoTime()
    except (Py4JError, OSError):
        return True
    return False


def format_java_exception(exception: Any) -> str:
    """Format the first lines of a Java exception and of its root cause as one line."""
    root_cause = exception
    while cause := root_cause.getCause():
        root_cause = cause
    messages = (throwable.toString().partition("\n")[0] for throwable in (exception, root_cause))
    return "; ".join(dict.fromkeys(messages))


def get_jvm_view() -> Any:
    """Return Py4J's view of the driver's JVM, whose attributes are the Java packages."""
    return SparkContext._jvm


def get_jvm_temporary_directory() -> str:
    """Return the JVM's java.io.tmpdir."""
    return get_jvm_view().java.lang.System.getProperty("java.io.tmpdir")


def has_java_class(class_name: str) -> bool:
    """Return whether the fully qualified `class_name` is on the driver's class path."""
    return _get_class_loader().getResource(class_name.replace(".", "/") + ".class") is not None


def add_driver_jars(jars: list[Path]) -> None:
    """Add `jars` to the class loader of the running driver, as --jars would have at start-up."""
    for jar in jars:
        _get_class_loader().addURL(get_jvm_view().java.net.URL(jar.as_uri()))


def write_hadoop_file(location: str, content: bytes) -> None:
    """Write `content` to `location` on any Hadoop file system, replacing an existing file.

    Raises:
        OSError: This process has no driver JVM, or the write fails.
    """
    if SparkContext._gateway is None and "PYSPARK_GATEWAY_PORT" not in os.environ:
        raise OSError("writing to a URL requires the driver's JVM, which this run did not start")
    try:
        SparkContext._ensure_initialized()
        apache = get_jvm_view().org.apache
        path = apache.hadoop.fs.Path(location)
        hadoop_conf = apache.spark.deploy.SparkHadoopUtil.get().newConfiguration(apache.spark.SparkConf())
        with closing(path.getFileSystem(hadoop_conf).create(path, True)) as stream:
            stream.write(content)
    except (Py4JError, PySparkException) as error:
        raise OSError(summarise_spark_error(error)) from None


def _get_class_loader() -> Any:
    return get_jvm_view().java.lang.Thread.currentThread().getContextClassLoader()
