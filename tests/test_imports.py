"""People who only calibrate, adapt or reweight never wait for torch."""

import pkgutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import skunderspec

CALIBRATE = """
import sys

import sklearn
from sklearn.frozen import FrozenEstimator

config = sklearn.get_config()
import skunderspec
from skunderspec import RobustIsotonicCalibrator, RobustLogisticCalibrator
from skunderspec import calibration, datasets, metrics, model_selection

data = datasets.make_redundant_cues(300, class_sep=1, random_state=0)
sites = [row % 3 for row in range(300)]
for calibrator in RobustIsotonicCalibrator(), RobustLogisticCalibrator():
    probabilities = calibrator.fit(data.X, data.y, groups=sites).predict_proba(data.X)
    calibrator.from_json(calibrator.to_json())
metrics.environment_report(data.y, probabilities, groups=sites)
model = calibration.ModelAdapter(lambda scores: scores)
calibration.compare_calibrators(model, probabilities, data.y, groups=sites)
rows = datasets.make_two_bit(1000, random_state=0)
reweighted = skunderspec.ReweightedClassifier(random_state=0)
assert reweighted.fit(rows.X, rows.y, groups=rows.groups).shortcut_found_
adapted = skunderspec.AdaptedClassifier(FrozenEstimator(reweighted))
adapted.fit(rows.X_test[:30], rows.y_test[:30]).predict_proba(rows.X_test)
assert "matplotlib" not in sys.modules

from skunderspec import plotting

plotting.ReliabilityDisplay.from_predictions(data.y, probabilities, groups=sites)
assert sklearn.get_config() == config
print(sorted({"cvxpy", "skorch", "torch"} & set(sys.modules)))
"""


def test_calibrating_loads_no_torch_and_changes_no_setting():
    run = subprocess.run([sys.executable, "-c", CALIBRATE], capture_output=True, text=True)
    assert run.stdout.strip() == "[]", run.stderr


def test_names_load_on_first_use():
    assert skunderspec.ManifoldProjector is skunderspec.manifold.ManifoldProjector
    assert set(skunderspec.__all__) <= set(dir(skunderspec))
    with pytest.raises(AttributeError, match="no attribute 'Missing'"):
        _ = skunderspec.Missing


def test_the_api_page_lists_every_public_name():
    listed = set((Path(__file__).parents[1] / "doc" / "api.rst").read_text().split())
    for module in pkgutil.iter_modules(skunderspec.__path__, "skunderspec."):
        if "._" not in module.name:
            assert set(import_module(module.name).__all__) <= listed
