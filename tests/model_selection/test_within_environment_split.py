import numpy as np
import pandas as pd
import pytest
import sklearn
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.dummy import DummyClassifier
from sklearn.model_selection import GridSearchCV

from skunderspec.exceptions import EnvironmentWarning, MissingGroupsWarning
from skunderspec.model_selection import WithinEnvironmentSplit

X, Y, SITES = np.zeros((60, 1)), np.arange(60) % 2, np.repeat(["a", "b", "c"], 20)


@given(
    st.lists(st.integers(10, 40), min_size=1, max_size=5),
    st.sampled_from([(2, None), (5, None), (1, 0.25), (3, 0.3), (1, 0.8), (3, 1 / 3)]),
)
def test_each_site_and_class_gives_its_share_once(sizes, settings):
    n_splits, test_size = settings
    rng = np.random.default_rng(0)
    groups = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    y, times_tested = rng.choice(["no", "yes"], len(groups), p=[0.8, 0.2]), np.zeros(len(groups))
    cv = WithinEnvironmentSplit(n_splits, test_size=test_size, random_state=0)
    for train, test in cv.split(groups, y, groups):
        assert sorted([*train, *test]) == list(range(len(y)))
        times_tested[test] += 1
        for cells in (groups, 2 * groups + (y == "yes")):
            counts = np.bincount(cells)
            share = np.bincount(cells[test], minlength=len(counts))
            assert np.abs(share - counts * (test_size or 1 / n_splits)).max() <= 1
    assert times_tested.max() == 1
    assert test_size or times_tested.min() == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("routed", [False, True])
def test_a_search_hands_over_the_groups(routed):
    search = GridSearchCV(DummyClassifier(), {}, cv=WithinEnvironmentSplit(2))
    with sklearn.config_context(enable_metadata_routing=routed):
        assert search.fit(X, Y, groups=SITES).best_score_ == 0.5


def test_seeds_and_containers():
    def first(seed, *data):
        return next(WithinEnvironmentSplit(random_state=seed).split(*data))[1].tolist()

    expected = first(0, X, Y, SITES)
    assert first(0, sparse.csr_array(X), Y.tolist(), pd.Series(SITES, Y)) == expected
    assert first(1, X, Y, SITES) != expected
    assert first(0, X, np.linspace(0, 1, 60), SITES) == first(0, X, None, SITES)


def test_awkward_groups():
    with pytest.warns(EnvironmentWarning, match="'tiny' has too few rows"):
        next(WithinEnvironmentSplit().split(X, Y, ["tiny", *SITES[1:]]))
    with pytest.warns(MissingGroupsWarning):
        next(WithinEnvironmentSplit().split(X, Y))
    with pytest.raises(ValueError, match="3 rows are too few"):
        next(WithinEnvironmentSplit().split(X[:3], groups=SITES[:3]))


@pytest.mark.parametrize(
    "options", [{"n_splits": 1}, {"test_size": 0.3}, {"test_size": 20}, {"random_state": -1}]
)
def test_parameters_are_checked(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        WithinEnvironmentSplit(**options)


def test_near_copies_stay_on_one_side():
    rng, patients = np.random.default_rng(0), np.arange(60).repeat(4)
    visits = rng.normal(size=(60, 8))[patients] + 0.001 * rng.normal(size=(240, 8))
    for train, test in WithinEnvironmentSplit().split(visits, Y[patients], SITES[patients]):
        assert not set(patients[train]) & set(patients[test])
        assert np.unique(SITES[patients[test]], return_counts=True)[1].min() >= 12
