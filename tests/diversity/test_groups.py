import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.metrics import adjusted_rand_score

from skunderspec.datasets import make_collages, make_redundant_cues
from skunderspec.diversity._cues import _groups
from skunderspec.diversity._cues._groups import find_groups


@given(st.integers(0, 1000), st.integers(1, 6), st.integers(2, 3))
def test_blocks_are_recovered_in_any_column_order(seed, n_cues, n_classes):
    data = make_redundant_cues(
        600, n_cues=n_cues, n_classes=n_classes, n_unlabeled=1, n_test=1, random_state=seed
    )
    order = np.random.default_rng(seed).permutation(data.X.shape[1])
    labels, truth = find_groups(data.X[:, order], data.y).labels, data.feature_cues[order]
    assert adjusted_rand_score(truth[truth >= 0], labels[truth >= 0]) == 1


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("max_links", [2**22, 256 * 20])
def test_tiles_are_recovered(container, max_links, monkeypatch):
    monkeypatch.setattr(_groups, "_MAX_LINKS", max_links)
    data = make_collages(n_samples=2000, random_state=0)
    labels, busy = find_groups(container(data.X), data.y).labels, data.X.std(axis=0) > 0.1
    assert adjusted_rand_score(data.feature_cues[busy], labels[busy]) == 1


def test_unlabeled_rows_join_features_that_are_independent_given_their_cue():
    rng = np.random.default_rng(0)
    y, cues = rng.integers(2, size=1000), np.repeat([0, 1, 2], 3)
    X = rng.normal(2 * y[:, None], size=(1000, 9))
    unlabeled = rng.normal(2 * rng.integers(2, size=(1000, 3))[:, cues])
    assert find_groups(X, y).n_groups == 9
    assert adjusted_rand_score(cues, find_groups(X, y, unlabeled).labels) == 1


def test_a_split_touches_one_group_and_leaves_no_part_empty():
    data = make_redundant_cues(600, n_cues=2, n_noise_features=0, random_state=0)
    grouping = find_groups(data.X, data.y)
    split = grouping.split(1, 5)
    assert np.bincount(split.labels).tolist() == [5, 1, 1, 1, 1, 1]
    np.testing.assert_array_equal(split.labels == 0, grouping.labels == 0)
