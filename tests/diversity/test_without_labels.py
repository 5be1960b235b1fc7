"""Sites and unlabeled rows choose a member, on the evidence of `find_shortcuts`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GroupKFold, cross_val_score
from torch import nn

from skunderspec import DiverseEnsembleClassifier
from skunderspec.exceptions import EnvironmentWarning
from skunderspec.shortcuts import find_shortcuts

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
MIXING = np.linalg.qr(np.random.default_rng(0).normal(size=(12, 12))).Q
SITES = np.arange(1500) % 2
BEST = 0.885  # the accuracy of the label's own cue


def rows(agreement, seed):
    """A weak cue of the label and a strong shortcut, blended into every column."""
    rng = np.random.default_rng(seed)
    y, X = rng.integers(2, size=1500), rng.normal(size=(1500, 12))
    shortcut = y ^ (rng.random(1500) > agreement)
    X[:, :2] += np.column_stack([1.2 * (2 * y - 1), 4 * (2 * shortcut - 1)])
    return X @ MIXING, y, shortcut


X, Y, _ = rows(np.where(SITES, 0.99, 0.88), 0)
X_TEST, Y_TEST, SHORTCUT = rows(0.5, 1)


def ensemble(**options):
    return DiverseEnsembleClassifier(**{"random_state": 0, "max_iter": 100, **options})


@pytest.mark.parametrize("module", [None, nn.Linear(12, 1)])
def test_sites_single_out_the_member_that_predicts(module):
    fitted = ensemble(module=module, learning_rate_init=0.03).fit(X, Y, groups=SITES)
    assert (fitted.independence_, fitted.best_estimator_.members_) == ("reweighting", (0,))
    assert_array_equal(fitted.predict_proba(X_TEST), fitted.select().predict_proba(X_TEST))
    assert fitted.score(X_TEST, Y_TEST) > BEST - 0.025 > fitted.baseline_.score(X_TEST, Y_TEST)
    assert fitted.member(1).score(X_TEST, SHORTCUT) > 0.98
    assert set(fitted.select().checks_["outcome"]) == {"passed"}
    report = find_shortcuts(X, Y, groups=SITES, random_state=0)
    pd.testing.assert_frame_equal(fitted.cues_.shortcuts, report.table)


@pytest.mark.parametrize(("in_pool", "degree"), [(0.5, 2), (0, 2), (0.935, 1)])
def test_unlabeled_rows_choose_if_they_show_a_shortcut(in_pool, degree, recwarn):
    unlabeled, (X_val, y_val, _) = rows(in_pool, 2)[0], rows(0.935, 3)
    fitted = ensemble().fit(X, Y, X_unlabeled=unlabeled)
    verdict = find_shortcuts(X, Y, X_unlabeled=unlabeled, random_state=0).table["verdict"][0]
    assert verdict == ("shortcut" if degree > 1 else "suspect")
    diagnosis = fitted.diagnose(X_val, y_val, X_unlabeled=unlabeled)
    assert diagnosis.degree == degree
    assert ("shortcut in the fit: x0" in str(diagnosis)) == (degree > 1)
    assert not hasattr(fitted, "best_estimator_")
    model = fitted.select()
    assert (model.score(X_TEST, Y_TEST) > BEST - 0.025) == bool(model.members_) == (degree > 1)
    assert len(recwarn) == (degree == 1)


def test_one_site_keeps_the_baseline_until_labels_choose():
    fitted = ensemble().fit(X, Y)
    with pytest.warns(UserWarning, match="Nothing singles out a member, so the baseline is kept"):
        model = fitted.select()
    assert model.checks_["outcome"].tolist() == ["failed", "not reached"]
    assert_array_equal(model.predict(X_TEST), fitted.baseline_.predict(X_TEST))
    assert fitted.select(X_TEST[:200], Y_TEST[:200]).score(X_TEST, Y_TEST) > BEST - 0.025
    with pytest.raises(ValueError, match="Pass both X_val and y_val"):
        fitted.select(scoring="roc_auc")


def test_groups_that_are_no_use_as_sites_change_nothing():
    quick, few = ensemble(max_iter=5, independence="reweighting"), slice(300)
    expected = quick.fit(X[few], Y[few]).predict_proba(X_TEST)
    for groups in np.zeros(300), np.arange(300), np.arange(300) // 3:
        assert_allclose(quick.fit(X[few], Y[few], groups=groups).predict_proba(X_TEST), expected)
    with pytest.warns(EnvironmentWarning, match="missing .* in 1 row"):
        quick.fit(X[few], Y[few], groups=[None, *SITES[1:300]])
    assert_allclose(quick.predict_proba(X_TEST), expected)
    # Without routing, the groups reach the splitter alone.
    scores = cross_val_score(quick, X[few], Y[few], groups=SITES[few], cv=GroupKFold(2))
    assert np.isfinite(scores).all()


def test_a_warm_start_goes_on_without_the_shortcut_or_is_refused():
    fitted = ensemble(warm_start=True, max_iter=60, learning_rate_init=0.03)
    fitted.fit(X, Y, groups=SITES).fit(*rows(0.9, 4)[:2])
    assert fitted.score(X_TEST, Y_TEST) > BEST - 0.025
    with pytest.raises(ValueError, match="a cue that these rows do not show"):
        fitted.fit(X_TEST, Y_TEST)
    one_site = ensemble(warm_start=True, max_iter=5, independence="cosine").fit(X, Y)
    with pytest.raises(ValueError, match="showed no shortcut, and these sites do"):
        one_site.fit(X, Y, groups=SITES)
