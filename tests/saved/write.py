"""Save this release's models, and what they predict: ``python -m tests.saved.write``.

Run it once for each release. It only adds files, and never overwrites one.
"""

import warnings
from pathlib import Path
from zipfile import ZIP_DEFLATED

import joblib
import numpy as np
import pandas as pd
import sklearn
import skops.io
import torch
from scipy.special import expit, softmax
from scipy.stats import ortho_group
from sklearn.base import BaseEstimator
from sklearn.naive_bayes import GaussianNB
from torch import nn

import skunderspec
from skunderspec import calibration, inspection, metrics, model_selection, shortcuts
from skunderspec.calibration import IdentityCalibrator
from skunderspec.datasets import make_collages, make_hospitals, make_redundant_cues
from skunderspec.exceptions import CollapseWarning, EnvironmentWarning
from tests import cases

METHODS = (
    "predict",
    "predict_proba",
    "predict_proba_members",
    "input_gradients",
    "attributions",
    "transform",
)
SCORERS = ("accuracy", "auc", "brier", "ece", "log_loss", "mmce", "smooth_ece")


def answers(model, X):
    """Everything that a model says about these rows, or a result holds, as plain arrays."""
    if hasattr(model, "set_score_request") and callable(model):
        rows = np.arange(len(X))
        return {"score": np.array(model(scoring_model(), X, rows % 2, groups=rows // 4))}
    if hasattr(model, "split"):
        return {"split": np.array([test for _, test in model.split(X, groups=X[:, 0])])}
    if isinstance(model, shortcuts.ShortcutReport) and X.ndim == 2:
        return {"transform": np.asarray(model.transform(X)), **dict(public_values(model, X))}
    if not isinstance(model, BaseEstimator):
        return dict(public_values(model, X))
    if hasattr(model, "feature_names_in_"):
        X = pd.DataFrame(X, columns=model.feature_names_in_)
    found = {name: getattr(model, name)(X) for name in METHODS if hasattr(model, name)}
    if hasattr(model, "project"):
        found["project"] = model.project(X, X)
        found["inverse_transform"] = model.inverse_transform(found["transform"])
    if hasattr(model, "select"):
        found["select"] = model.select(X, model.predict_members(X)[-1]).predict_proba(X)
    return {name: np.array(value.tolist()) for name, value in found.items()}


def public_values(result, X):
    for name in (name for name in dir(result) if not name.startswith("_")):
        value = getattr(result, name)
        if isinstance(value, BaseEstimator):
            yield name, value.predict_proba(X)
        elif isinstance(value, pd.DataFrame):
            yield from ((f"{name}.{key}", np.array(value[key].tolist())) for key in value)
        elif not callable(value) and (array := np.array(value)).dtype != object:
            yield name, array


def scoring_model():
    return calibration.ModelAdapter(expit, output="probability")


def calibrators():
    """Only one holds a scikit-learn model, whose files only scikit-learn can vouch for."""
    makers = {
        "isotonic": cases.ISOTONIC.make(estimator="precomputed"),
        "sigmoid": cases.LOGISTIC.make(estimator="precomputed"),
        "temperature": cases.LOGISTIC.make(estimator="precomputed", method="temperature"),
        "intercept": cases.LOGISTIC.make(estimator="precomputed", method="intercept"),
        "identity": IdentityCalibrator("precomputed"),
        "custom": calibration.CustomCalibrator("precomputed", method=GaussianNB()),
    }
    for n_classes in (2, 3):
        X, y, sites = cases.site_data(n_classes=n_classes)
        scores = softmax(np.outer(X[:, 0], range(n_classes)) - np.arange(n_classes) ** 2, axis=1)
        labels, sites = np.array(list("abc"))[y], np.array(["north", "south", "west"])[sites]
        for name, calibrator in makers.items():
            yield f"{name}-{n_classes}", calibrator.fit(scores, labels, groups=sites), scores
        adapted = calibration.AdaptedClassifier("precomputed").fit(scores, labels)
        yield f"adapted-{n_classes}", adapted, scores


def networks():
    X, y, sites = cases.site_data(n_classes=3)
    frame = pd.DataFrame(X).add_prefix("f")
    for case in [*cases.NETWORKS, cases.PCA]:
        labels = y if case is cases.REGRESSOR else np.array(list("abc"))[y]
        yield str(case), cases.fit(case.make(), frame, labels, sites), X
    linear = cases.CLOVE.make(hidden_layer_sizes=())
    yield "CLOvEClassifier-linear", linear.fit(X, y > 0, groups=sites), X


def reweighted():
    """Naive Bayes is the scikit-learn model whose files change least between its releases."""
    data = cases.shortcut_data()
    model = cases.REWEIGHTED.make(estimator=GaussianNB())
    yield "ReweightedClassifier", model.fit(data.X, data.y, groups=data.groups), data.X
    default = cases.REWEIGHTED.make().fit(data.X, data.y, groups=data.groups)
    yield "ReweightedClassifier-default", default, data.X


def hospitals():
    """Results on a raw frame, whose rows an .npz file cannot hold."""
    data = make_hospitals(random_state=0)
    report = shortcuts.find_shortcuts(data.X, data.y, groups=data.groups, random_state=0)
    model = cases.REWEIGHTED.make(remove=0).fit(data.X, data.y)
    audit = inspection.audit(model, data.X_val, data.y_val, groups=data.groups_val)
    for result in report, audit, audit.explanation, audit.threshold:
        yield type(result).__name__, result, data.y


def thresholds():
    X, y, sites = cases.site_data()
    model = cases.THRESHOLD.make(estimator="precomputed")
    yield "RobustThresholdClassifier", model.fit(expit(X[:, :1]), y, groups=sites), expit(X[:, :1])
    data = cases.shortcut_data()
    report = shortcuts.find_shortcuts(data.X, data.y, groups=data.groups, random_state=0)
    yield "ShortcutReport-embedding", report, data.X


def ensembles():
    """Each kind of independence keeps its masks, or its inputs, in a form of its own."""
    data = make_redundant_cues(600, n_cues=2, n_noise_features=2, random_state=0)
    for kind in ("support", "cosine", "prediction"):
        ensemble = cases.ENSEMBLE.make(independence=kind, max_iter=60)
        yield f"ensemble-{kind}", ensemble.fit(data.X, data.y, X_unlabeled=data.X_unlabeled), data.X
    target = {"X_val": data.X_target[0], "y_val": data.y_target[0]}
    ensemble = cases.ENSEMBLE.make(max_iter=60).fit(data.X, data.y, **target)
    yield "ensemble-distilled", ensemble, data.X
    yield "MemberClassifier", ensemble.best_estimator_, data.X


def rarer_ensembles():
    data = make_collages(n_samples=3000, rotate=True, random_state=0)
    ensemble = cases.ENSEMBLE.make(n_estimators="auto", max_iter=100)
    ensemble.fit(data.X, data.y, X_unlabeled=data.X_unlabeled)
    yield "ensemble-unmixed", ensemble, data.X
    data = make_redundant_cues(600, n_cues=2, n_noise_features=2, random_state=0)
    rotation = ortho_group.rvs(data.X.shape[1], random_state=0)
    ensemble = cases.ENSEMBLE.make(independence="prediction", max_iter=60)
    ensemble.fit(data.X @ rotation, data.y, X_unlabeled=data.X_unlabeled @ rotation)
    yield "ensemble-recombined", ensemble, data.X @ rotation
    yield "Cues", ensemble.cues_, data.X
    shortcut = cases.shortcut_data()
    ensemble = cases.ENSEMBLE.make(n_estimators="auto", max_iter=60)
    yield "ensemble-sites", ensemble.fit(shortcut.X, shortcut.y, groups=shortcut.groups), shortcut.X
    for name, settings in {
        "row-masks": {"per_row_masks": True},
        "feature-groups": {"feature_groups": np.arange(data.X.shape[1]) % 3 - 1},
        "projector": {"independence": "cosine", "manifold": cases.PCA.make()},
    }.items():
        yield f"ensemble-{name}", cases.ENSEMBLE.make(**settings).fit(data.X, data.y), data.X


def own_modules():
    """They are made of torch's own classes, which can be imported wherever the file is loaded."""
    X, y, sites = cases.site_data()
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 1))
    for case in cases.SUPERVISED_NETWORKS:
        yield f"{case}-module", cases.fit(case.make(module=module), X, y, sites), X
    fitted = cases.CLOVE.make(module=module, max_iter=100).fit(X, y, groups=sites)
    ensemble = cases.ENSEMBLE.make(module=module, per_row_masks=True)
    yield "ensemble-row-masks-module", ensemble.fit(X, y, X_val=X[:40], y_val=y[:40]), X
    yield "MemberClassifier-module", ensemble.select(X, y), X
    adapter = calibration.ModelAdapter(fitted.module_)
    yield "ModelAdapter-module", adapter, X
    yield "isotonic-module", cases.ISOTONIC.make(estimator=adapter).fit(X, y, groups=sites), X


def results():
    X, y, sites = cases.site_data()
    risks, sites = expit(3 * X[:, 0] - 1), np.array(["north", "south", "west"])[sites]
    data = make_redundant_cues(600, n_cues=2, n_noise_features=2, random_state=0)
    ensemble = cases.ENSEMBLE.make(max_iter=60).fit(data.X, data.y)
    with sklearn.config_context(enable_metadata_routing=True):
        scorers = {name: metrics.make_environment_scorer(name) for name in SCORERS}
    for result in (
        ensemble.diagnose(data.X_val, data.y_val, X_unlabeled=data.X_unlabeled),
        calibration.robust_isotonic_regression(risks, y, groups=sites),
        calibration.compare_calibrators("precomputed", risks, y, groups=sites),
        metrics.environment_summary(y, risks, groups=sites, n_resamples=20, random_state=0),
        metrics.brier_decomposition(y, risks),
        metrics.calibration_test(y, risks, random_state=0),
        metrics.invariance_test(y, risks, groups=sites, random_state=0),
        model_selection.CalibrationRefit(0.7),
        model_selection.WorstEnvironmentRefit(),
    ):
        yield type(result).__name__, result, risks
    yield (
        "WithinEnvironmentSplit",
        model_selection.WithinEnvironmentSplit(2, random_state=0),
        np.ones((12, 1)),
    )
    yield from ((f"scorer-{name}", scorer, X[:, 0]) for name, scorer in scorers.items())


def write(folder, name, model, X):
    """Add one model's files. Those of a model that is there already stay as they are."""
    if any(folder.glob(f"{name}.*")):
        raise FileExistsError(f"{folder / name} is saved already, and is never overwritten.")
    expected = answers(model, X[:12])
    joblib.dump(model, folder / f"{name}.joblib", compress=9)
    np.savez_compressed(folder / f"{name}.npz", X=X[:12], **expected)
    if not name.endswith("-module"):
        skops.io.dump(model, folder / f"{name}.skops", compression=ZIP_DEFLATED)
        if hasattr(model, "to_json") and not name.startswith("custom"):
            (folder / f"{name}.json").write_text(model.to_json())


def main():
    if not skunderspec.__version__.replace(".", "").isdigit():
        raise SystemExit(f"{skunderspec.__version__} is no release. Set __version__ first.")
    for category in (CollapseWarning, EnvironmentWarning):
        warnings.simplefilter("ignore", category)
    folder = Path(__file__).parent / skunderspec.__version__
    folder.mkdir(exist_ok=True)
    for group in (
        calibrators,
        networks,
        reweighted,
        hospitals,
        thresholds,
        ensembles,
        rarer_ensembles,
        own_modules,
        results,
    ):
        for name, model, X in group():
            try:
                write(folder, name, model, X)
            except FileExistsError as refusal:
                print(refusal)


if __name__ == "__main__":
    main()
