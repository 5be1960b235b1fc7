"""Site labels, as people keep them, reach every estimator that needs them."""

import datetime
from contextlib import nullcontext

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    LeaveOneGroupOut,
    cross_val_score,
    cross_validate,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skunderspec.exceptions import EnvironmentWarning
from skunderspec.metrics import make_environment_scorer
from tests import cases
from tests.cases import each, fitted_output, output, site_data, unstable_data

pytestmark = [cases.QUIET, each(cases.SITE_AWARE)]
X, Y, SITES = unstable_data()
NAMES = np.array(["<a>", "_b", "c$"])[SITES]


def count_environments(estimator, X, y):
    return len((estimator[-1] if hasattr(estimator, "steps") else estimator).environments_)


def test_the_sites_matter_on_these_rows(case):
    shuffled = np.random.default_rng(0).permutation(SITES)
    # Its default weighs these equal sites as it weighs their rows.
    minimax = {"objective": "brier"} if case is cases.LOGISTIC else {}
    real, other = (fitted_output(case.make(**minimax), X, Y, sites) for sites in (SITES, shuffled))
    assert np.abs(real - other).max() > 0.002


@pytest.mark.parametrize("in_pipeline", [False, True])
def test_with_routing_a_search_passes_sites_unasked(case, in_pipeline, routing):
    model = make_pipeline(StandardScaler(), case.make()) if in_pipeline else case.make()
    search = GridSearchCV(model, {}, cv=LeaveOneGroupOut(), scoring=count_environments)
    search.fit(X, Y, groups=NAMES)
    assert [search.cv_results_[f"split{k}_test_score"][0] for k in range(3)] == [2, 2, 2]
    assert count_environments(search.best_estimator_, X, Y) == 3


def test_without_routing_lost_sites_are_refused_with_the_fix(case):
    model, cv = make_pipeline(StandardScaler(), case.make()), LeaveOneGroupOut()
    for call in (
        lambda: GridSearchCV(model, {}, cv=cv).fit(X, Y, groups=NAMES),
        lambda: cross_validate(case.make(), X, Y, groups=NAMES, cv=cv),
        lambda: cross_val_score(model, X, Y, groups=NAMES, cv=cv, n_jobs=2),
    ):
        with pytest.raises(ValueError, match=r"set_config\(enable_metadata_routing=True\)"):
            call()
    options = {"cv": [(SITES < 2, SITES == 2)], "scoring": count_environments}
    passed = cross_val_score(case.make(), X, Y, groups=NAMES, params={"groups": NAMES}, **options)
    assert passed.tolist() == [2]


def test_nested_search(case, routing, monkeypatch):
    rows, labels, sites = unstable_data(240, n_sites=4)
    estimator, seen = case.make(), []
    plain_fit = type(estimator).fit

    def recording_fit(self, X, y, sample_weight=None, *, groups=None):
        seen.append(len(plain_fit(self, X, y, groups=groups).environments_))
        return self

    monkeypatch.setattr(type(estimator), "fit", recording_fit)
    scorer = make_environment_scorer("mse" if case is cases.REGRESSOR else "brier")
    options = {"cv": LeaveOneGroupOut(), "scoring": scorer, "error_score": "raise"}
    search = GridSearchCV(estimator, {}, **options)
    scores = cross_validate(search, rows, labels, params={"groups": sites}, **options)["test_score"]
    assert np.isfinite(scores).sum() == 4
    assert seen == [2, 2, 2, 3] * 4


def test_splitting_by_patient_while_fitting_by_hospital(case, routing):
    model = case.make().set_fit_request(groups="site")
    search = GridSearchCV(model, {}, cv=GroupKFold(2), scoring=count_environments)
    search.fit(X, Y, groups=np.arange(len(Y)) // 6, site=NAMES)
    assert search.best_score_ == 3
    assert_array_equal(search.best_estimator_.environments_, ["<a>", "_b", "c$"])


def test_every_kind_of_label_gives_the_same_result(case):
    expected = fitted_output(case.make(), X, Y, SITES)
    days = np.datetime64("2024-01-01") + SITES
    kinds = {
        "strings": NAMES,
        "list": NAMES.tolist(),
        "integers": 10 * SITES - 5,
        "categorical": pd.Categorical(NAMES, categories=["c$", "unused", "<a>", "_b"]),
        "datetime64": days,
        "dates": [datetime.date(2024, 1, 1 + site) for site in SITES],
        "time zones": pd.Series(days).dt.tz_localize("UTC"),
        "shuffled index": pd.Series(NAMES, index=np.random.default_rng(0).permutation(len(Y))),
        "polars": pl.Series(NAMES, dtype=pl.Categorical),
    }
    for kind, labels in kinds.items():
        assert_allclose(fitted_output(case.make(), X, Y, labels), expected, err_msg=kind)


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA, ""])
def test_missing_labels_are_counted(case, missing):
    with pytest.raises(ValueError, match=r"groups is missing .* in 2 rows"):
        case.make().fit(X, Y, groups=[missing, missing, *NAMES[2:]])


def test_near_twins_are_both_named(case):
    with pytest.warns(EnvironmentWarning, match="'Site A', 'site a '"):
        case.make().fit(X, Y, groups=np.array(["Site A", "site a ", "B"])[SITES])


@pytest.mark.parametrize(
    ("odd_rows", "weight"),
    [(Y >= 0, 1), (np.arange(len(Y)) == 0, 1), ((Y == 1) & (SITES < 2), 1), (SITES == 0, 0)],
    ids=["the only site", "one row", "one class", "no weight"],
)
def test_an_awkward_site_gives_a_valid_result_and_is_named(case, odd_rows, weight):
    harmless = case is cases.REGRESSOR and odd_rows.sum() > 1 and Y[odd_rows].all()
    # The threshold's promise counts the sites that have events, which its own tests check.
    harmless |= case is cases.THRESHOLD and weight > 0
    with nullcontext() if harmless else pytest.warns(EnvironmentWarning, match="'odd'"):
        estimator = case.make().fit(
            X, Y, np.where(odd_rows, weight, 1), groups=np.where(odd_rows, "odd", NAMES)
        )
    assert np.isfinite(output(estimator, X)).all()
    assert ("odd" in estimator.environments_) == (weight > 0)


def test_a_row_id_is_refused(case):
    with pytest.raises(ValueError, match="looks like a row id"):
        case.make().fit(X, Y, groups=np.arange(len(Y)))


def test_too_many_sites_are_refused(case):
    with pytest.raises(ValueError, match="10,001 environments, and the limit is 10,000"):
        case.make().fit(*site_data(30_003)[:2], groups=np.arange(30_003) // 3)


def test_several_columns_give_one_environment_for_each_combination(case):
    years = 2023 + np.arange(len(Y)) // 180
    expected = fitted_output(case.make(), X, Y, 2 * SITES + years)
    estimator = case.make().fit(X, Y, groups=pd.DataFrame({"hospital": NAMES, "year": years}))
    assert_allclose(output(estimator, X), expected)
    assert list(estimator.environments_[:3]) == ["<a>, 2023", "<a>, 2024", "_b, 2023"]
