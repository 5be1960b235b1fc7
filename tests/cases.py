"""Quick versions of every estimator, and data for them, for the tests that concern them all."""

import inspect
from dataclasses import dataclass, field

import numpy as np
import pytest
from sklearn.base import is_classifier, is_regressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression

import skunderspec
from skunderspec.datasets import make_confounded_environments

QUIET = pytest.mark.filterwarnings(
    "ignore::skunderspec.exceptions.EnvironmentWarning",
    "ignore::skunderspec.exceptions.CollapseWarning",
    "ignore:Training stopped:sklearn.exceptions.ConvergenceWarning",
)


@dataclass(frozen=True)
class Case:
    name: str
    settings: dict = field(default_factory=dict)
    variant: str = ""

    def __str__(self):
        return self.name + self.variant

    def make(self, **changes):
        return getattr(skunderspec, self.name)(**self.settings | changes)


class FrozenOnFirstUse(FrozenEstimator):
    """Each test brings its own columns and labels, which no one frozen model could serve."""

    def fit(self, X, y):
        return FrozenEstimator(LogisticRegression(C=0.01, solver="newton-cholesky").fit(X, y))


_NETWORK = {"hidden_layer_sizes": (8,), "max_iter": 6, "random_state": 0}
ISOTONIC = Case("RobustIsotonicCalibrator", {"cv": 2})
LOGISTIC = Case("RobustLogisticCalibrator", {"cv": 2})
# With a given weight, so that the penalty trains on any data.
CLOVE = Case("CLOvEClassifier", _NETWORK | {"penalty_weight": 10})
REGRESSOR = Case("CLOvERegressor", _NETWORK | {"penalty_weight": 10})
IRM = Case("MultiEnvironmentClassifier", _NETWORK)
ENSEMBLE = Case("DiverseEnsembleClassifier", _NETWORK | {"n_estimators": 2})
REWEIGHTED = Case("ReweightedClassifier", {"random_state": 0})
ADAPTED = Case("AdaptedClassifier", {"estimator": FrozenOnFirstUse(LogisticRegression())})
THRESHOLD = Case(
    "RobustThresholdClassifier",
    {"estimator": LogisticRegression(), "confidence": 0.5, "target": 0.8, "cv": 2},
)
PCA = Case("ManifoldProjector", {"random_state": 0}, "-pca")
VAE = Case("ManifoldProjector", _NETWORK | {"method": "vae"}, "-vae")

CALIBRATORS = [ISOTONIC, LOGISTIC]
SUPERVISED_NETWORKS = [CLOVE, REGRESSOR, IRM, ENSEMBLE]
NETWORKS = [*SUPERVISED_NETWORKS, VAE]
SITE_AWARE = [*CALIBRATORS, CLOVE, REGRESSOR, IRM, REWEIGHTED, THRESHOLD]
CLASSIFIERS = [*CALIBRATORS, CLOVE, IRM, ENSEMBLE, REWEIGHTED, ADAPTED]
EVERY = [*CALIBRATORS, *NETWORKS, PCA, REWEIGHTED, ADAPTED, THRESHOLD]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=str)


def site_data(n_samples=240, n_sites=3, n_classes=2, seed=0):
    """X holds small multiples of 1/8, which every floating type stores exactly."""
    rng = np.random.RandomState(seed)
    y, sites = rng.randint(n_classes, size=n_samples), np.arange(n_samples) % n_sites
    X = rng.normal(size=(n_samples, 6)) + np.outer(y, [1.5, 1, -1, 0, 0, 0])
    X[:, 3] += sites / 2
    return np.round(8 * X) / 8, y, sites


def unstable_data(n_samples=360, n_sites=3, seed=0):
    """`site_data` whose last column nearly gives the label at all sites but the last."""
    X, y, sites = site_data(n_samples, n_sites, seed=seed)
    holds = np.random.RandomState(seed + 1).rand(n_samples) < np.where(sites < n_sites - 1, 1, 0.6)
    X[:, :3] -= np.outer(y, [0.5, 0.75, -0.75])
    X[:, 5] = y == holds
    return X, y, sites


def shortcut_data(cell_size=800, n_classes=2, agreement=(0.99, 0.85), seed=0):
    """The first columns show the class faintly, the next the shortcut clearly; two are noise."""
    y, attribute = np.divmod(np.repeat(np.arange(n_classes**2), cell_size), n_classes)
    unit = np.eye(n_classes)
    X = np.column_stack([1.5 * unit[y], 6 * unit[attribute], np.zeros((len(y), 2))])
    X = np.round(8 * (X + np.random.RandomState(seed).normal(size=X.shape))) / 8
    return make_confounded_environments(X, y, attribute, agreement=agreement, random_state=seed)


def fit(estimator, X, y, sites, **options):
    """Pass the sites to an estimator that takes them."""
    if "groups" in inspect.signature(estimator.fit).parameters:
        options["groups"] = sites
    return estimator.fit(X, y, **options)


def output(estimator, X):
    """The most detailed thing that the estimator says about each row."""
    if isinstance(estimator, skunderspec.RobustThresholdClassifier):
        return estimator.predict_proba(X) - estimator.threshold_
    if is_classifier(estimator):
        return estimator.predict_proba(X)
    return estimator.predict(X) if is_regressor(estimator) else estimator.transform(X)


def fitted_output(estimator, X, y, sites, **options):
    return output(fit(estimator, X, y, sites, **options), X)
