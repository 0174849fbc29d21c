"""Spark Connect compared with classic Spark, and the overhead of spark-submit."""

import json
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.generated_logs import ensure_log
from benchmarks.matrix_passes import time_warm_calls
from benchmarks.peers import start_stock_session
from benchmarks.process_runner import (
    PROJECT_ROOT,
    measure_process,
    measure_spark_startup,
    print_table,
    run_popbias,
    submit_job,
)

# The audit settings of each route. "in tasks" forces the route that a large log takes on a cluster.
ROUTES: dict[str, dict[str, Any]] = {"by default": {}, "in tasks": {"whole_rows": 0}}
# In place of a master URL, selects classic Spark with the Connect server's settings.
_SERVER_SETTINGS = "server-settings"


def print_audit_timings(master: str) -> None:
    """Audit DataFrames in one session on `master`, and print the seconds of each audit as JSON."""
    import popbias_spark

    if master == _SERVER_SETTINGS:
        # `start_spark` reuses this active session.
        start_stock_session(
            {"spark.driver.memory": "4g", "spark.sql.shuffle.partitions": "2", "spark.ui.enabled": "false"}
        )
    spark = popbias_spark.start_spark({"spark.master": master})
    seconds = {}
    # The first audits of "seasons" warm up the session, and the later ones overwrite their timings.
    for log_name in ("seasons", "dated", "seasons", "wide"):
        for route, settings in ROUTES.items():
            start_time = time.perf_counter()
            popbias_spark.audit(spark.read.parquet(str(ensure_log(log_name).resolve())), **settings)
            seconds[f"{log_name}, {route}"] = time.perf_counter() - start_time
    print(json.dumps(seconds | _time_transfers(spark)))


def _time_transfers(spark: Any) -> dict[str, float]:
    """Time jobs that compute nothing: an empty one, and one that sends and returns the vectors of a pass on wide."""
    from popbias_spark.execution.engine_factory import create_engine

    arrays = {"an empty job": np.ones(1), "a job that returns 13 MB": np.random.default_rng(0).random(13 * 10**6 // 8)}
    with ExitStack() as scope:
        partitions = create_engine(spark).parallelize([0, 1]).persist(scope)
        run_job = partial(partitions.aggregate, lambda partition, array: len(list(partition)) * array)
        return {label: time_warm_calls(partial(run_job, array)) for label, array in arrays.items()}


def measure_connect_overhead() -> None:
    """Compare audits on a local Connect server with audits on classic Spark."""
    from tests.clusters import installations, servers

    def time_audits(master: str) -> dict[str, float]:
        return measure_process(sys.executable, "-m", "benchmarks.clusters", master).row

    with (
        tempfile.TemporaryDirectory() as directory,
        servers.run_connect_server(installations.PROJECT_INSTALLATION, sys.executable, Path(directory), "") as url,
    ):
        connect_seconds = time_audits(url)
    classic_seconds = time_audits(_SERVER_SETTINGS)
    tuned_seconds = time_audits("local[2]")
    rows = [
        [label, seconds, seconds / classic_seconds[label], seconds / tuned_seconds[label]]
        for label, seconds in connect_seconds.items()
    ]
    headers = ["", "Connect, s", "÷ classic with the server's settings", "÷ classic with start_spark's settings"]
    print_table("An audit in a warm session", headers, rows)


def measure_submit_overhead() -> None:
    """Compare an audit through spark-submit with the `popbias` command."""
    startup_seconds = measure_spark_startup().seconds
    rows = []
    for log_name in ("dated", "wide"):
        log_path = ensure_log(log_name)
        with tempfile.TemporaryDirectory() as output_directory:
            job = submit_job(PROJECT_ROOT / "jobs" / "audit.py", log_path, "--out", output_directory, "--json")
        command = run_popbias("audit", log_path)
        rows.append([log_name, command.seconds, job.seconds, job.seconds - command.seconds, startup_seconds])
    print_table("spark-submit", ["seconds", "command", "job", "overhead", "a job that only starts Spark"], rows)


CASES = {"connect": measure_connect_overhead, "submitting": measure_submit_overhead}

if __name__ == "__main__":
    print_audit_timings(*sys.argv[1:])
