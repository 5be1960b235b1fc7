"""Models and results survive saving, and files from every release keep their predictions."""

import io
import os
import pickle
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import skops.io
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from torch import nn

import skunderspec
from skunderspec import _legacy, _saving, calibration, metrics
from tests import cases
from tests.cases import each, fit, output, site_data
from tests.saved.write import answers, write

pytestmark = cases.QUIET
X, Y, SITES = site_data()
SITES = np.array(["north", "south", "west"])[SITES]
FRAME, LABELS = pd.DataFrame(X).add_prefix("f"), pd.Series(["no", "yes"])[Y]
SAVED = sorted(p for p in (Path(__file__).parent / "saved").glob("[0-9]*/*") if p.suffix != ".npz")


def load_skops(path):
    """Trust this package's plain classes and NumPy's types, and nothing of torch."""
    unknown = skops.io.get_untrusted_types(file=path)
    allowed = ("skunderspec.", "numpy.", "sklearn.", "tests.cases.")
    return skops.io.load(path, trusted=[name for name in unknown if name.startswith(allowed)])


FORMATS = {
    "pickle": (
        lambda thing, path: path.write_bytes(pickle.dumps(thing)),
        lambda path: pickle.loads(path.read_bytes()),
    ),
    "joblib": (joblib.dump, joblib.load),
    "read-only joblib": (joblib.dump, lambda path: joblib.load(path, mmap_mode="r")),
    "skops": (skops.io.dump, load_skops),
}


def copies(thing, folder, formats=tuple(FORMATS)):
    for name in formats:
        dump, load = FORMATS[name]
        dump(thing, folder / name)
        yield load(folder / name)


@each(cases.EVERY)
def test_estimators_round_trip(case, tmp_path):
    model = fit(case.make(), FRAME, Y if case is cases.REGRESSOR else LABELS, SITES)
    for copy in copies(model, tmp_path):
        assert_equal(answers(copy, X), answers(model, X))


@each(cases.CALIBRATORS)
def test_calibrators_round_trip_with_a_frozen_model_and_dated_sites(case, tmp_path):
    frozen = FrozenEstimator(LogisticRegression().fit(X, Y))
    days = np.datetime64("2024-01-01") + np.arange(len(Y)) % 3
    model = case.make(estimator=frozen).fit(X, Y, groups=days)
    for copy in copies(model, tmp_path):
        assert_equal(answers(copy, X), answers(model, X))
        assert_array_equal(copy.environments_, np.unique(days))


@each(cases.SUPERVISED_NETWORKS)
def test_own_modules_round_trip(case, tmp_path):
    module = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 1))
    model = fit(case.make(module=module), X, Y, SITES)
    for copy in copies(model, tmp_path, ["pickle", "joblib"]):
        assert_equal(answers(copy, X), answers(model, X))


def test_a_loaded_ensemble_can_still_distill(tmp_path):
    ensemble = cases.ENSEMBLE.make().fit(X, Y)
    first, *others = (
        model.distill(X, Y, X_val=X[:50], y_val=Y[:50]).predict_proba(X)
        for model in (ensemble, *copies(ensemble, tmp_path))
    )
    assert_array_equal(others, [first] * len(FORMATS))


P = 1 / (1 + np.exp(1 - X[:, 0]))
RESULTS = {
    "diagnose": lambda: cases.ENSEMBLE.make().fit(X, Y).diagnose(X, Y, X_unlabeled=X[::-1]),
    "select": lambda: cases.ENSEMBLE.make().fit(X, Y).select(X, Y),
    "regression": lambda: calibration.robust_isotonic_regression(P, Y, groups=SITES),
    "comparison": lambda: calibration.compare_calibrators("precomputed", P, Y, groups=SITES),
    "summary": lambda: metrics.environment_summary(Y, P, groups=SITES, n_resamples=10),
    "decomposition": lambda: metrics.brier_decomposition(Y, P),
    "calibration test": lambda: metrics.calibration_test(Y, P),
    "invariance test": lambda: metrics.invariance_test(Y, P, groups=SITES),
}


def contents(thing):
    """Any result or estimator as nested plain values."""
    if isinstance(thing, pd.DataFrame):
        return thing.to_dict()
    if isinstance(thing, list | tuple):
        return [contents(item) for item in thing]
    if isinstance(thing, np.ndarray) or not hasattr(thing, "__dict__"):
        return thing
    return type(thing), {name: contents(value) for name, value in vars(thing).items()}


@pytest.mark.parametrize("name", RESULTS)
def test_results_round_trip(name, tmp_path):
    result = RESULTS[name]()
    for copy in copies(result, tmp_path):
        assert type(copy) is type(result)
        assert_equal(contents(copy), contents(result))


def test_a_scorer_round_trips(tmp_path, routing):
    scorer, model = metrics.make_environment_scorer("brier"), LogisticRegression().fit(X, Y)
    for copy in copies(scorer, tmp_path, ["pickle", "joblib"]):
        assert copy(model, X, Y, groups=SITES) == scorer(model, X, Y, groups=SITES)


PREDICT = """
import sys, joblib
from tests.cases import output
models, X = joblib.load(sys.argv[1])
joblib.dump([output(model, X) for model in models], sys.argv[1])
"""


def test_loading_in_a_new_process_without_a_gpu(tmp_path):
    """The networks train on a GPU wherever there is one."""
    models = [case.make(device="auto") for case in cases.NETWORKS]
    models += [
        case.make(device="auto", module=nn.Linear(6, 1)) for case in cases.SUPERVISED_NETWORKS
    ]
    models += [case.make() for case in cases.EVERY if case not in cases.NETWORKS]
    path = tmp_path / "models.joblib"
    joblib.dump(([fit(model, X, Y, SITES) for model in models], X), path)
    subprocess.run(
        [sys.executable, "-c", PREDICT, path],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        cwd=Path(__file__).parents[1],
        check=True,
    )
    for model, found in zip(models, joblib.load(path), strict=True):
        assert_allclose(found, output(model, X), atol=1e-5)


def load_saved(path):
    if path.suffix == ".json":
        return type(joblib.load(path.with_suffix(".joblib"))).from_json(path.read_text())
    return FORMATS[path.suffix[1:]][1](path)


@pytest.mark.parametrize("path", SAVED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_files_of_every_release_predict_as_they_did(path):
    if path.stem == "ReweightedClassifier-default" and hasattr(LogisticRegression(), "multi_class"):
        pytest.skip("it holds a LogisticRegression of a later scikit-learn")
    expected = dict(np.load(path.with_suffix(".npz")))
    found = answers(load_saved(path), expected.pop("X"))
    for method, values in expected.items():
        if values.dtype.kind == "f":
            assert_allclose(found[method], values, atol=1e-6, err_msg=method)
        else:
            assert_array_equal(found[method], values, err_msg=method)


@pytest.mark.skipif("dev" in skunderspec.__version__, reason="only releases are saved")
def test_this_release_has_a_file_of_every_estimator():
    ours = [path for path in SAVED if path.parent.name == skunderspec.__version__]
    assert {type(load_saved(path)).__name__ for path in ours} >= set(skunderspec.__all__)


def names_in(thing):
    """The names of this package that a pickle of ``thing`` holds."""
    found = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("skunderspec"):
                found.add((module, name))
            return super().find_class(module, name)

    Reader(io.BytesIO(pickle.dumps(thing))).load()
    return found


@pytest.mark.parametrize(
    "path", [p for p in SAVED if p.suffix == ".joblib"], ids=lambda p: f"{p.parent.name}/{p.stem}"
)
def test_saving_again_names_only_public_classes_and_keeps_every_parameter(path):
    loaded = joblib.load(path)
    for module, name in names_in(loaded):
        assert name in import_module(module.partition("._")[0]).__all__
    if hasattr(loaded, "get_params"):
        assert loaded.get_params(deep=False).keys() <= vars(loaded).keys()


def test_every_old_name_can_be_imported():
    for module, names in _legacy.OLD_NAMES.items():
        assert names.keys() <= vars(import_module(module)).keys()


@pytest.mark.parametrize("name", FORMATS)
@each([cases.ISOTONIC, cases.CLOVE])
def test_a_file_of_a_newer_format_is_refused(case, name, tmp_path, monkeypatch):
    dump, load = FORMATS[name]
    with monkeypatch.context() as newer:
        newer.setattr(_saving, "FORMAT_VERSION", _saving.FORMAT_VERSION + 1)
        dump(fit(case.make(), X, Y, SITES), tmp_path / "model")
    with pytest.raises(ValueError, match=r"saved by a newer skunderspec.*Upgrade"):
        load(tmp_path / "model")


def test_an_old_calibrator_loads_without_torch():
    path = Path(__file__).parent / "saved" / "0.1.0" / "CalibratorComparison.joblib"
    code = "import sys, joblib; print(joblib.load(sys.argv[1]).best_name, 'torch' in sys.modules)"
    run = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert run.stdout.split() == [joblib.load(path).best_name, "False"], run.stderr


def test_the_writer_never_overwrites(tmp_path):
    (tmp_path / "model.npz").write_text("kept")
    with pytest.raises(FileExistsError, match="never overwritten"):
        write(tmp_path, "model", None, X)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]
