"""Each estimator says when its penalty has too little to work with, or has left nothing."""

import numpy as np
import pytest
from sklearn.base import clone

from skunderspec import CLOvEClassifier, CLOvERegressor, MultiEnvironmentClassifier
from skunderspec.exceptions import CollapseWarning, EnvironmentWarning, MissingGroupsWarning

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CLASSIFIERS = [CLOvEClassifier(), MultiEnvironmentClassifier("vrex", penalty_weight=1e4)]


@pytest.fixture(params=[*CLASSIFIERS, CLOvERegressor()], ids=lambda model: type(model).__name__)
def model(request):
    return clone(request.param).set_params(max_iter=30, random_state=0)


def test_a_collapse_when_the_only_feature_is_spurious(model, two_bit):
    with pytest.warns(CollapseWarning, match="Lower penalty_weight") as caught:
        model.set_params(penalty_weight=1e5).fit(two_bit.X[:, 1:], two_bit.y, groups=two_bit.groups)
    assert caught[0].filename == __file__


def test_one_environment(model, two_bit):
    with pytest.warns(EnvironmentWarning, match="'Oslo' is the only one") as caught:
        model.fit(two_bit.X, two_bit.y, groups=["Oslo"] * len(two_bit.y))
    assert caught[0].filename == __file__


def test_missing_groups_draw_that_warning_alone(model, two_bit):
    with pytest.warns(MissingGroupsWarning):
        model.fit(two_bit.X, two_bit.y)


def test_a_small_environment_is_named(model, two_bit):
    groups = np.where(np.arange(len(two_bit.y)) < 99, "Bergen", "Oslo")
    with pytest.warns(EnvironmentWarning, match="'Bergen' has fewer than 100 rows"):
        model.set_params(penalty_weight=1).fit(two_bit.X, two_bit.y, groups=groups)


@pytest.mark.parametrize("classifier", CLASSIFIERS)
def test_an_environment_of_one_class_is_named(classifier, two_bit):
    groups = np.where((np.arange(len(two_bit.y)) < 400) & (two_bit.y == 1), "Bergen", "Oslo")
    with pytest.warns(EnvironmentWarning, match="'Bergen' has one class only") as caught:
        clone(classifier).set_params(penalty_weight=1).fit(two_bit.X, two_bit.y, groups=groups)
    assert caught[0].filename == __file__


def test_ordinary_training_needs_no_warning(model, two_bit):
    model.set_params(penalty_weight=0).fit(np.ones((40, 1)), two_bit.y[:40], groups=[0] * 40)
    assert np.ptp(model.predict(two_bit.X[:, :1])) == 0
