"""Worker processes, local or in a Dask cluster, give the serial results."""

import os

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, get_task_stream
from joblib import cpu_count, parallel_config
from joblib._parallel_backends import ThreadingBackend
from joblib.externals.loky import get_reusable_executor
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut, cross_validate

from skunderspec.calibration import compare_calibrators
from skunderspec.metrics import make_environment_scorer
from skunderspec.model_selection import leave_one_environment_out
from tests import cases

pytestmark = [cases.QUIET, pytest.mark.usefixtures("routing")]
X, Y, SITES = cases.site_data(360)


def search(n_jobs):
    grid = GridSearchCV(
        cases.CLOVE.make(),
        {"penalty_weight": [0, 10]},
        scoring=make_environment_scorer("brier"),
        cv=LeaveOneGroupOut(),
        error_score="raise",
        n_jobs=n_jobs,
    )
    return grid.fit(X, Y, groups=SITES).cv_results_["mean_test_score"]


def cross_fit(n_jobs):
    calibrator = cases.ISOTONIC.make(cv=LeaveOneGroupOut(), n_jobs=n_jobs)
    return calibrator.fit(X, Y, groups=SITES).predict_proba(X)


def compare(n_jobs):
    table = compare_calibrators(LogisticRegression(), X, Y, groups=SITES, n_jobs=n_jobs).table
    return table.select_dtypes("number")


def reweight(n_jobs):
    data = cases.shortcut_data()
    model = cases.REWEIGHTED.make(estimator=LogisticRegression(), n_jobs=n_jobs)
    model.fit(data.X, data.y, groups=data.groups)
    assert model.shortcut_found_
    return np.r_[model.row_weights_, model.evidence_["value"]]


def evaluate(n_jobs):
    table = leave_one_environment_out(cases.ENSEMBLE.make(), X, Y, groups=SITES, n_jobs=n_jobs)
    return table.select_dtypes("number")


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as workers, Client(workers):
        yield


@pytest.mark.parametrize("job", [search, cross_fit, compare, reweight, evaluate])
def test_a_dask_cluster_gives_the_serial_result(job, cluster):
    with get_task_stream() as stream, parallel_config(backend="dask"):
        found = job(n_jobs=2)
    assert stream.data, "nothing ran on the cluster"
    assert_allclose(found, job(n_jobs=1), atol=1e-7)


def test_an_ensemble_sends_no_nested_tasks():
    """A Dask worker that waits for one starts another fit, which may need a lock that it holds."""

    class Watched(ThreadingBackend):
        n_uses = 0

        def configure(self, *args, **kwargs):
            Watched.n_uses += 1
            return super().configure(*args, **kwargs)

    with parallel_config(backend=Watched()):
        cases.ENSEMBLE.make().fit(X, Y)
        assert Watched.n_uses == 0
        cross_fit(n_jobs=None)
        assert Watched.n_uses > 0


def test_two_jobs_give_the_serial_result_and_share_the_cores(monkeypatch):
    def observe(model, X, y):
        import torch

        total = model.predict_proba(X)[:, 1].sum()
        return {"threads": torch.get_num_threads(), "process": os.getpid(), "total": total}

    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):  # or the workers would inherit the limit
        monkeypatch.delenv(name, raising=False)
    options = {"cv": LeaveOneGroupOut(), "scoring": observe, "params": {"groups": SITES}}
    serial, parallel = (
        pd.DataFrame(cross_validate(cases.CLOVE.make(), X, Y, n_jobs=n, **options)) for n in (1, 2)
    )
    get_reusable_executor(reuse=True).shutdown()
    assert os.getpid() not in set(parallel["test_process"])
    assert np.all(parallel["test_threads"] <= max(1, cpu_count() // 2))
    assert_allclose(parallel["test_total"], serial["test_total"], rtol=1e-5)
