"""Start a Spark session, or reuse the caller's."""

import os
import signal
import sys
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession

from popbias_spark.config.solver_settings import SolverSettings
from popbias_spark.errors import SettingsError
from popbias_spark.spark import jvm
from popbias_spark.spark.available_memory import estimate_worker_memory_bytes
from popbias_spark.spark.compatibility import is_connect, is_spark_dataframe
from popbias_spark.spark.connect_session import LISTING_PARALLELISM_CONF, create_connect_session
from popbias_spark.spark.deployment import is_local_master
from popbias_spark.spark.executor_packaging import can_workers_import_package, distribute_package
from popbias_spark.spark.jars import ensure_delta_jars
from popbias_spark.spark.releases import require_matching_spark
from popbias_spark.spark.scratch_directories import create_scratch_directories, register_warehouse_cleanup
from popbias_spark.stage_timer import progress_logger

_DELTA_EXTENSION = "io.delta.sql.DeltaSparkSessionExtension"
_DEFAULT_CONF = {
    "spark.master": "local[*]",
    "spark.ui.showConsoleProgress": "false",
    "spark.python.sql.dataFrameDebugging.enabled": "false",  # it inspects the Python stack for every column expression
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    "spark.databricks.delta.snapshotPartitions": "1",
    **LISTING_PARALLELISM_CONF,
    # Each pass broadcasts an array of floats, which is incompressible.
    "spark.broadcast.compress": "false",
    "spark.broadcast.checksum": "false",
    "spark.buffer.size": str(2**20),
    # Shuffles and caches hold packed arrays, which take longer to compress than to send or to write.
    "spark.shuffle.compress": "false",
    "spark.rdd.compress": "false",
    "spark.task.maxDirectResultSize": "120m",
    # Over TCP, every Python task waits 40 ms for a delayed acknowledgement.
    "spark.python.unix.domain.socket.enabled": str(os.name == "posix").lower(),
    "spark.python.unix.domain.socket.dir": "/tmp",  # a socket path is limited to 104 bytes
}
_LOCAL_MODE_CONF = {
    "spark.ui.enabled": "false",
    "spark.driver.host": "127.0.0.1",
    "spark.sql.shuffle.partitions": str(os.cpu_count()),
    "spark.sql.sources.parallelPartitionDiscovery.threshold": "100000",
}
# By default glibc and Arrow's allocator return each large array to the OS when it is freed, so every pass would
# page-fault it in again, 4 KB at a time.
_MEMORY_RETENTION_CONF = {
    "spark.executorEnv.ARROW_DEFAULT_MEMORY_POOL": "system",
    "spark.executorEnv.GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    "spark.executorEnv.MALLOC_MMAP_THRESHOLD_": str(2**27),
    "spark.executorEnv.MALLOC_TRIM_THRESHOLD_": str(2**28),
}
# A worker with less memory than this cannot spare the 256 MB that those settings retain.
_MIN_RETAINING_WORKER_BYTES = 2**30
# spark.executor.pyspark.memory limits address space. Arrow's allocator reserves 1 GB of it, and glibc 64 MB per thread.
_LOW_ADDRESS_SPACE_CONF = {
    "spark.executorEnv.ARROW_DEFAULT_MEMORY_POOL": "system",
    "spark.executorEnv.MALLOC_ARENA_MAX": "1",
}


def start_spark(conf: Mapping[str, str] | None = None, *, hive: bool = False, verbose: bool = False) -> SparkSession:
    """Return the active Spark session, or start one with Delta.

    A new session uses the Connect server or the spark-submit JVM if there is one, and otherwise an embedded JVM.

    Args:
        conf: Spark settings for a new session. These, spark-defaults.conf and spark-submit's options all override this
            package's defaults.
        hive: Whether to store catalog tables in the Hive metastore, unless another catalog is configured.
        verbose: Whether to show Spark's log, which can contain input rows.

    Returns:
        The session.

    Raises:
        SettingsError: Java, SPARK_HOME, Delta's JARs or the Connect server is unusable, or Spark fails to start.
    """
    return get_active_session() or create_session(dict(conf or {}), hive=hive, verbose=verbose)


def get_active_session() -> SparkSession | None:
    """Return this thread's active session, or else the process's default session, or None."""
    try:
        return SparkSession.active()
    except PySparkException:
        return None


def create_session(conf: dict[str, str], *, hive: bool, verbose: bool, for_command: bool = False) -> SparkSession:
    """Start a session with Delta, without checking for an active one.

    Args:
        conf: See `start_spark`.
        hive: See `start_spark`.
        verbose: See `start_spark`.
        for_command: Whether to suppress the tracebacks that pyspark prints on SIGINT and when the JVM dies.

    Returns:
        The session.

    Raises:
        SettingsError: See `start_spark`.
    """
    master = conf.get("spark.master", "")
    connect_url = master if master.startswith("sc://") else conf.get("spark.remote") or os.environ.get("SPARK_REMOTE")
    if connect_url:
        return create_connect_session(connect_url, conf)
    with ExitStack() as scope:
        jars = []
        # If this variable is set, spark-submit has already started the JVM and selected the workers' Python.
        if "PYSPARK_GATEWAY_PORT" not in os.environ:
            worker_python = conf.get("spark.pyspark.python", os.environ.get("PYSPARK_PYTHON", sys.executable))
            scope.enter_context(jvm.override_environment(PYSPARK_PYTHON=worker_python))
            if SparkContext._gateway is None:
                jars = _start_embedded_jvm(conf, verbose)
        SparkContext._ensure_initialized()
        spark_conf = _build_spark_conf(conf, hive, verbose)
        if not jvm.has_java_class(_DELTA_EXTENSION):
            jars = ensure_delta_jars(dict(spark_conf.getAll()))
            jvm.add_driver_jars(jars)
        if not is_local_master(spark_conf.get("spark.master")):
            _extend_list_setting(spark_conf, "spark.jars", [jar.as_uri() for jar in jars])
        try:
            sigint_handler = signal.getsignal(signal.SIGINT)
            context: Any = SparkContext.getOrCreate(spark_conf)
            if for_command:
                signal.signal(signal.SIGINT, sigint_handler)
                context._accumulatorServer.handle_error = lambda *_: None
            return SparkSession.builder.config(conf=spark_conf).getOrCreate()
        except Py4JJavaError as error:
            raise SettingsError(f"Spark did not start: {jvm.format_java_exception(error.java_exception)}") from None


def _start_embedded_jvm(conf: dict[str, str], verbose: bool) -> list[Path]:
    """Start the JVM, and return the JARs added to it. None are added if the site or `conf` may provide a Delta."""
    require_matching_spark()
    jvm.require_java()
    jars = [] if jvm.has_site_settings() or _has_delta_dependency(conf) else ensure_delta_jars(conf)
    progress_logger.info("start: starting Spark")
    SparkContext._ensure_initialized(gateway=jvm.launch_jvm(conf, jars, verbose))
    return jars


def _has_delta_dependency(conf: dict[str, str]) -> bool:
    return any("delta-spark" in conf.get(key, "") for key in ("spark.jars", "spark.jars.packages"))


def _build_spark_conf(conf: dict[str, str], hive: bool, verbose: bool) -> SparkConf:
    spark_conf = SparkConf().setAll(list(conf.items()))
    defaults = dict(_DEFAULT_CONF)
    if not verbose:
        defaults["spark.log.level"] = "OFF"
    if spark_conf.contains("spark.executor.pyspark.memory"):
        defaults |= _LOW_ADDRESS_SPACE_CONF
    if hive:
        defaults["spark.sql.catalogImplementation"] = "hive"
    if is_local_master(spark_conf.get("spark.master")):
        if spark_conf.get("spark.popbias.requireCluster") == "true":
            raise SettingsError(
                "no cluster is configured, so Spark would run in local mode, but spark.popbias.requireCluster is true."
                " Set spark.master in the site's spark-defaults.conf, or POPBIAS_MASTER for conf/nightly.sh."
            )
        defaults |= _LOCAL_MODE_CONF | _MEMORY_RETENTION_CONF
        if can_workers_import_package():
            defaults["spark.python.daemon.module"] = "popbias_spark.spark.worker_daemon"
        scratch_roots = spark_conf.get("spark.local.dir", jvm.get_jvm_temporary_directory())
        spark_conf.set("spark.local.dir", create_scratch_directories(scratch_roots))
        register_warehouse_cleanup()
    else:
        defaults |= _build_cluster_defaults(spark_conf)
    for key, value in defaults.items():
        spark_conf.setIfMissing(key, value)
    if spark_conf.get("spark.app.name") == "pyspark-shell":
        spark_conf.setAppName("popbias")
    _extend_list_setting(spark_conf, "spark.sql.extensions", [_DELTA_EXTENSION])
    return spark_conf


def _build_cluster_defaults(spark_conf: SparkConf) -> dict[str, str]:
    defaults = {}
    # Spark appends extraJavaOptions to the site's defaultJavaOptions, which they would override.
    if not spark_conf.contains("spark.executor.defaultJavaOptions"):
        defaults["spark.executor.extraJavaOptions"] = " ".join(jvm.JVM_OPTIONS)
    if estimate_worker_memory_bytes(spark_conf.get, executor_cores=1) >= _MIN_RETAINING_WORKER_BYTES:
        defaults |= _MEMORY_RETENTION_CONF
    return defaults


def _extend_list_setting(spark_conf: SparkConf, key: str, values: list[str]) -> None:
    """Append `values` to a comma-separated setting, without duplicates."""
    entries = [*spark_conf.get(key, "").split(","), *values]
    spark_conf.set(key, ",".join(dict.fromkeys(filter(None, entries))))


def stop_session_immediately(spark: SparkSession) -> None:
    """Stop `spark` without waiting for pyspark's accumulator server, which takes up to a second to shut down."""
    context: Any = None if is_connect(spark) else spark.sparkContext
    accumulator_server = getattr(context, "_accumulatorServer", None)
    if accumulator_server:
        context._accumulatorServer = None
    if not jvm.has_jvm_exited():
        spark.stop()
    if accumulator_server:
        if isinstance(accumulator_server.server_address, str):  # the path of a Unix domain socket
            Path(accumulator_server.server_address).unlink(missing_ok=True)
        threading.Thread(target=accumulator_server.shutdown, daemon=True).start()


def get_session(log: str | DataFrame, settings: SolverSettings) -> SparkSession:
    """Return the session in which to audit `log`, and ensure that its executors can import this package.

    Args:
        log: The log. A Spark DataFrame is audited in its own session, and any other log in that of `start_spark`.
        settings: Supplies the solver, which the session must support.

    Returns:
        The session.

    Raises:
        SettingsError: The solver is mllib on Spark Connect, or the session or its executors are unusable.
    """
    spark = log.sparkSession if is_spark_dataframe(log) else start_spark()
    if settings.solver == "mllib" and is_connect(spark):
        raise SettingsError(
            "--solver mllib needs classic Spark, since Spark Connect has no RowMatrix. Remove the option."
        )
    distribute_package(spark)
    return spark
