import doctest
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from skunderspec.calibration import RobustIsotonicCalibrator, RobustLogisticCalibrator

CALIBRATORS = {
    "isotonic": RobustIsotonicCalibrator,
    "sigmoid": RobustLogisticCalibrator,
    "temperature": partial(RobustLogisticCalibrator, method="temperature"),
}


@pytest.fixture(params=CALIBRATORS)
def make_calibrator(request):
    return CALIBRATORS[request.param]


@pytest.fixture(scope="session")
def documented_apply():
    """The NumPy function that the format's page prints."""
    page = (Path(__file__).parents[2] / "doc" / "json_format.rst").read_text(encoding="utf-8")
    namespace = {}
    for example in doctest.DocTestParser().get_examples(page):
        if example.source.startswith(("import ", "def ")):
            exec(example.source, namespace)
    return namespace["apply_calibrator"]


def _hospitals(n_classes):
    rng = np.random.default_rng(n_classes)
    X = rng.normal(size=(480, 4))
    codes = np.arange(480) % 4
    logits = 1.5 * X[:, :n_classes] + 0.4 * rng.normal(size=(4, n_classes))[codes]
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    probabilities = np.exp(2 * X[:, :n_classes])
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    sites = np.array(["east", "north", "south", "west"])[codes]
    return SimpleNamespace(X=X, y=y, sites=sites, scores=probabilities)


@pytest.fixture
def binary():
    return _hospitals(2)


@pytest.fixture
def multiclass():
    return _hospitals(3)


@pytest.fixture(params=[2, 3], ids=["binary", "multiclass"])
def data(request):
    return _hospitals(request.param)
