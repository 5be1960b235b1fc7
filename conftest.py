"""Settings and fixtures for the tests and for the code in the docs."""

import gc
import os
from pathlib import Path

import pytest

# One thread a process: the tests run in parallel, on problems too small to gain from more.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "Agg")

import sklearn
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks the objects of torch and the other libraries
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _restore_sklearn_config():
    with sklearn.config_context():
        yield


@pytest.fixture
def routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets that doc/benchmarks/index.rst describes; skips without it."""
    default = Path(__file__).parent.parent / "shared" / "data"
    folder = Path(os.environ.get("SKUNDERSPEC_DATA", default))
    if not folder.is_dir():
        pytest.skip("the real data sets are not here; set SKUNDERSPEC_DATA")
    return folder
