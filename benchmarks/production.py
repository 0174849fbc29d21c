"""Audits of filtered Delta tables and text logs on each route, compared with another release and with stock Spark."""

import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.process_runner import (
    BIN_DIRECTORY,
    PROJECT_ROOT,
    ProcessMeasurement,
    measure_process,
    print_table,
    run_peer,
)
from benchmarks.production_logs import WORKLOADS, Workload

CLUSTER_MASTER = "local-cluster[2,1,5120]"
ROUTES = ("embedded", "tasks", "executors")
_STAGES = ("ingest", "svd", "gram", "baseline")
_EXACT_COLUMNS = ("snapshot", "rows_read", "n_users", "n_items", "n_edges", "wedges", "butterflies")
_SIGMA_TOLERANCE = 1e-6


def compare_routes(
    workload_name: str, routes: Sequence[str], baseline: Path | None, stock_timeout: float | None
) -> None:
    """Print the seconds of a workload on each of `routes`, and the ratios to the references.

    Args:
        workload_name: A key of `WORKLOADS`.
        routes: Elements of `ROUTES`. "tasks" is an embedded run with --whole-rows 0.
        baseline: The virtual environment of another release, if any.
        stock_timeout: The seconds after which stock Spark is stopped, or None not to run it.

    Raises:
        SystemExit: The figures of two runs differ.
    """
    workload = WORKLOADS[workload_name]
    runs = {}
    rows = []
    for route in routes:
        route_runs = _measure_route(workload, route, BIN_DIRECTORY)
        baseline_runs = _measure_route(workload, route, baseline.absolute() / "bin") if baseline else {}
        for label, run in route_runs.items():
            seconds = _list_seconds(run)
            runs[label] = run
            rows.append([label, *seconds, run.peak_gib, run.root_peak_gib])
            if baseline_runs:
                baseline_run = baseline_runs[label]
                baseline_seconds = _list_seconds(baseline_run)
                runs[f"{label}, baseline"] = baseline_run
                rows.append(["  baseline", *baseline_seconds, baseline_run.peak_gib, baseline_run.root_peak_gib])
                rows.append(["  times faster", *np.divide(baseline_seconds, seconds)])
    report = next(iter(runs.values())).row
    title = f"{workload_name}: {report['rows_read']:,} rows, {report['n_users']:,} users × {report['n_items']:,} items"
    print_table(title, ["seconds", "whole", *_STAGES, "peak GiB", "driver's Python, GiB"], rows)
    for label, run in runs.items():
        _require_equal_figures(label, run.row, report)
    print("\nThe figures of these runs are equal.")
    if stock_timeout is not None and workload.stock_where:
        _compare_with_stock_spark(workload, runs, stock_timeout)


def _measure_route(workload: Workload, route: str, bin_directory: Path) -> dict[str, ProcessMeasurement]:
    """Measure the release in `bin_directory`, and return its runs by label."""
    log_path = workload.ensure_log().absolute()
    environment = {"PATH": f"{bin_directory}{os.pathsep}{os.environ['PATH']}"}
    if bin_directory != BIN_DIRECTORY:
        # Otherwise Spark's workers would import this checkout from the working directory.
        environment |= {"PYTHONPATH": "", "PYTHONSAFEPATH": "1"}
    if route == "executors":
        if workload.window_days is None:
            sys.exit("The route `executors` needs a workload with a window. Pass --route tasks or --route embedded.")
        command = [bin_directory / "python", "-P", PROJECT_ROOT / "benchmarks" / "repeated_audit.py", CLUSTER_MASTER]
        run = measure_process(*command, log_path, workload.window_days, workload.where, extra_environment=environment)
        warm_seconds = run.rows[1]["seconds"]
        return {
            "executors, cold": replace(run, seconds=run.seconds - warm_seconds),
            "executors, warm": replace(run, seconds=warm_seconds, rows=run.rows[1:]),
        }
    options = [*workload.options, *(["--whole-rows", "0"] if route == "tasks" else [])]
    with tempfile.TemporaryDirectory() as directory:
        command = [bin_directory / "popbias", "audit", log_path, "--out", Path(directory, "reports"), "--json"]
        return {route: measure_process(*command, *options, extra_environment=environment)}


def _list_seconds(run: ProcessMeasurement) -> list[float]:
    return [run.seconds, *(run.stage_seconds[stage] for stage in _STAGES)]


def _list_sigmas(report: dict) -> list[float]:
    return [direction["sigma"] for direction in report["spectrum"]]


def _require_equal_figures(label: str, actual: dict, expected: dict) -> None:
    """Compare the figures that `actual`, a report or the result of stock Spark, has with the report `expected`."""
    for column in actual.keys() & _EXACT_COLUMNS:
        if actual[column] != expected[column]:
            sys.exit(f"{label}: {column} is {actual[column]}; expected {expected[column]}")
    sigmas = actual.get("sigma") or _list_sigmas(actual)
    if not np.allclose(sigmas, _list_sigmas(expected), rtol=_SIGMA_TOLERANCE, atol=0):
        sys.exit(f"{label}: σ is {sigmas}; expected {_list_sigmas(expected)}")


def _compare_with_stock_spark(workload: Workload, runs: dict[str, ProcessMeasurement], timeout: float) -> None:
    rows = []
    for label, master in (("embedded", "local[*]"), ("executors, cold", CLUSTER_MASTER)):
        if label in runs:
            stock = run_peer("stock", workload.ensure_log().absolute(), timeout, master, workload.stock_where)
            is_complete = "sigma" in stock.row
            if is_complete:
                _require_equal_figures("stock Spark", stock.row, runs[label].row)
            stage_seconds = [stock.stage_seconds.get(stage) for stage in _STAGES[:3]]
            rows.append([master, stock.seconds, *stage_seconds, stock.seconds / runs[label].seconds, not is_complete])
    print_table("Stock Spark", ["seconds", "whole", *_STAGES[:3], "÷ popbias", "timed out"], rows)
