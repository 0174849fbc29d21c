import json
import subprocess
import sys
from functools import partial

import pandas as pd
import pytest

from popbias_spark.synthetic import SyntheticLogSpec, generate_synthetic_log
from tests.clusters.installations import PROJECT_INSTALLATION, build_environment, ensure_cached_directory
from tests.clusters.smoke_checks import CONNECT_STEPS, RetailLog, assert_smoke_results, run_command, run_smoke_test
from tests.conftest import ROOT
from tests.support import reference


@pytest.fixture(scope="session")
def retail_log(tmp_path_factory):
    """The public Online Retail log if it is available, and otherwise a synthetic log with the same columns."""
    data_directory = ROOT.parent / "shared" / "data"
    if data_directory.exists():
        expected = json.loads((data_directory / "expected.json").read_text())
        window_metrics = expected["online-retail --snapshot 2011-11-30 --window 28d"]
        return RetailLog(data_directory / "online-retail" / "by-day", expected["online-retail"], window_metrics)
    events = generate_synthetic_log(SyntheticLogSpec(60_000, 2000, 800, group_count=8, day_count=42)).to_pandas()
    events.columns = ["CustomerID", "StockCode", "InvoiceDate", "Country"]
    time_shift = pd.Timestamp("2026-01-01") - pd.Timestamp("2011-10-25")
    events["InvoiceDate"] = events["InvoiceDate"].dt.tz_localize(None) - time_shift
    directory = tmp_path_factory.mktemp("retail")
    for day, rows in events.groupby(events["InvoiceDate"].dt.date):
        rows.to_csv(directory / f"{day}.csv", index=False)
    window_events = events[events["InvoiceDate"].between("2011-11-03", "2011-12-01", inclusive="left")]
    return RetailLog(directory, _compute_reference_metrics(events), _compute_reference_metrics(window_events))


def _compute_reference_metrics(events):
    matrix = reference.build_dense_matrix(events, "CustomerID", "StockCode")[0].astype(float)
    sigma, cosines = reference.compute_dense_spectrum(matrix)
    return {
        "n_users": matrix.shape[0],
        "n_items": matrix.shape[1],
        "n_edges": matrix.sum(),
        "wedges": reference.count_wedges_from_degrees(matrix),
        "butterflies": reference.count_butterflies_from_gram(matrix),
        "gram_frobenius_sq": ((matrix.T @ matrix) ** 2).sum(),
        "sigma": sigma[:20].tolist(),
        "cos_theta": cosines,
    }


@pytest.fixture(scope="session")
def ensure_run_directory(tmp_path_factory, worker_id):
    """A function that calls `fill(directory)` once for all of pytest's workers, and returns that directory."""
    base_directory = tmp_path_factory.getbasetemp()
    run_directory = base_directory if worker_id == "master" else base_directory.parent

    def ensure_directory(name, fill):
        def create_directory(directory):
            directory.mkdir()
            fill(directory)

        return ensure_cached_directory(name, None, create_directory, run_directory)

    return ensure_directory


@pytest.fixture(scope="session")
def baseline_results(retail_log, ensure_run_directory):
    """The results of the smoke test on the project's embedded Spark."""
    run_baseline = partial(run_smoke_test, [sys.executable], log=retail_log.directory, steps=CONNECT_STEPS)
    return json.loads((ensure_run_directory("baseline", run_baseline) / "results.json").read_text())["results"]


@pytest.fixture
def assert_expected_results(request, retail_log):
    """A function that checks smoke test results against the reference metrics and the baseline."""
    return lambda results: assert_smoke_results(results, retail_log, request.getfixturevalue("baseline_results"))


@pytest.fixture(scope="session")
def bundle_directory(ensure_run_directory):
    """The output of `popbias bundle --environment`."""
    command = [PROJECT_INSTALLATION.bin / "popbias", "bundle", ".", "--environment"]
    return ensure_run_directory("bundle", partial(run_command, command, environment=build_environment()))


@pytest.fixture(scope="session")
def dependencies_only_python(bundle_directory, tmp_path_factory):
    """An interpreter that has the package's dependencies, but neither the package nor pyspark."""
    directory = tmp_path_factory.mktemp("dependencies")
    subprocess.run(["tar", "-xzf", bundle_directory / "environment.tar.gz"], cwd=directory, check=True)
    python = directory / "bin" / "python"
    script = "from importlib.util import find_spec; assert not find_spec('popbias_spark') and not find_spec('pyspark')"
    subprocess.run([python, "-I", "-c", script], check=True)
    return python
