"""What must hold for every classifier, on seeded random problems."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tests import cases
from tests.cases import each, fit, fitted_output, shortcut_data, site_data

pytestmark = cases.QUIET
FEW = settings(max_examples=4)
SEEDS, N_CLASSES = st.integers(0, 999), st.integers(2, 4)
NAMES = st.lists(st.text("aB1_<$é", min_size=1), min_size=4, max_size=4, unique_by=str.casefold)
# A network's first weights belong to positions, of classes or of rows. The others have one optimum.
CONVEX = [case for case in cases.CLASSIFIERS if case not in cases.NETWORKS]


def problem(case, seed, n_classes):
    """One on which the estimator has something to do."""
    if case is not cases.REWEIGHTED:
        return site_data(120, n_classes=n_classes, seed=seed)
    data = shortcut_data(800 // n_classes, n_classes, (0.99, 0.8, 0.8), seed)
    return data.X, data.y, data.groups


@each(cases.CLASSIFIERS)
@settings(max_examples=5)
@given(seed=SEEDS, n_classes=N_CLASSES, exponent=st.integers(-6, 6), spread=st.floats(0, 2))
def test_probabilities_are_a_distribution_that_predict_follows(
    case, seed, n_classes, exponent, spread
):
    X, y, sites = problem(case, seed, n_classes)
    weights = np.random.default_rng(seed).lognormal(sigma=spread, size=len(y))
    estimator, X = fit(case.make(), X, y, sites, sample_weight=weights), X * 10.0**exponent
    probabilities = estimator.predict_proba(X)
    assert probabilities.shape == (len(y), n_classes)
    assert np.all((probabilities >= 0) & (probabilities <= 1))
    assert_allclose(probabilities.sum(axis=1), 1)
    chosen = probabilities[np.arange(len(y)), estimator.predict(X)]
    assert_allclose(chosen, probabilities.max(axis=1))


@each(cases.CLASSIFIERS)
@FEW
@given(
    seed=SEEDS,
    n_classes=N_CLASSES,
    names=NAMES.map(sorted).map(np.array),
    container=st.sampled_from([pd.DataFrame, pl.DataFrame, np.ndarray.tolist]),
)
def test_names_and_containers_change_nothing(case, seed, n_classes, names, container):
    X, y, sites = problem(case, seed, n_classes)
    plain = fit(case.make(), X, y, sites)
    named = fit(case.make(), container(X), names[y].tolist(), pd.Series(names[sites]))
    assert_array_equal(named.classes_, names[:n_classes])
    assert_allclose(named.predict_proba(container(X)), plain.predict_proba(X), atol=1e-4)


@each([case for case in cases.SITE_AWARE if case in cases.CLASSIFIERS])
@FEW
@given(seed=SEEDS, n_classes=N_CLASSES, order=st.sampled_from([[2, 1, 0], [1, 2, 0]]))
def test_the_order_of_the_sites_names_changes_nothing(case, seed, n_classes, order):
    X, y, sites = problem(case, seed, n_classes)
    found = fitted_output(case.make(), X, y, np.array(order)[sites])
    assert_allclose(found, fitted_output(case.make(), X, y, sites), atol=2e-3)


@each(CONVEX)
@FEW
@given(seed=SEEDS, n_classes=N_CLASSES)
def test_reversing_the_labels_reverses_the_columns(case, seed, n_classes):
    X, y, sites = problem(case, seed, n_classes)
    found = fitted_output(case.make(), X, -y, sites)[:, ::-1]
    assert_allclose(found, fitted_output(case.make(), X, y, sites), atol=2e-3)


@each(CONVEX)
@FEW
@given(seed=SEEDS, n_classes=N_CLASSES)
def test_the_order_of_the_training_rows_changes_nothing_where_no_split_matters(
    case, seed, n_classes
):
    """Folds follow the rows, so calibrators get a frozen model, and reweighting no shortcut."""
    X, y, sites = site_data(120, n_classes=n_classes, seed=seed)
    frozen = cases.ADAPTED.settings["estimator"].fit(X, y)
    estimator = case.make() if case is cases.REWEIGHTED else case.make(estimator=frozen)
    order = np.random.default_rng(seed).permutation(len(y))
    found = fit(estimator, X[order], y[order], sites[order]).predict_proba(X)
    assert_allclose(found, fitted_output(estimator, X, y, sites), atol=1e-5)


@pytest.mark.parametrize("n_classes", [2, 3])
@each(cases.CLASSIFIERS)
def test_a_rows_prediction_owes_nothing_to_the_other_rows(case, n_classes):
    X, y, sites = problem(case, 0, n_classes)
    estimator = fit(case.make(), X, y, sites)
    expected = estimator.predict_proba(X)
    for rows in np.random.default_rng(0).permutation(len(y)), np.array([7]):
        assert_allclose(estimator.predict_proba(X[rows]), expected[rows], atol=1e-6)
