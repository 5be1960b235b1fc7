from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skunderspec import DiverseEnsembleClassifier
from skunderspec.datasets import make_redundant_cues
from skunderspec.diversity._rivals import largest_rival_set


def diagnosed(n_cues):
    data = make_redundant_cues(1000, n_cues=n_cues, as_frame=True, random_state=1)
    fitted = DiverseEnsembleClassifier(random_state=0).fit(data.X, data.y)
    return data, fitted, fitted.diagnose(data.X_val, data.y_val, X_unlabeled=data.X_unlabeled)


@pytest.mark.parametrize("n_cues", [1, 2, 4])
def test_degree_counts_the_cues(n_cues):
    degree = diagnosed(n_cues)[2].degree
    assert isinstance(degree, int)
    assert degree == n_cues


def test_the_report_agrees_with_the_members_predictions_and_gradients():
    data, fitted, report = diagnosed(2)
    inside, outside = fitted.predict_members(data.X_val), fitted.predict_members(data.X_unlabeled)
    np.testing.assert_allclose(report.scores, (inside == data.y_val).mean(axis=1))
    assert report.disagreement_in_domain[0, 1] == pytest.approx(np.mean(inside[0] != inside[1]))
    assert report.disagreement_unlabeled[0, 1] == pytest.approx(np.mean(outside[0] != outside[1]))
    np.testing.assert_allclose(report.gradient_overlap, np.eye(2), atol=1e-3)
    reliance = (np.abs(fitted.input_gradients(data.X_val)) * data.X.std().to_numpy()).sum(axis=1)
    np.testing.assert_allclose(report.importances, reliance / reliance.sum(axis=1, keepdims=True))

    cues = [{name[:4] for name in names} for names in report.top_features(5)]
    assert cues in ([{"cue0"}, {"cue1"}], [{"cue1"}, {"cue0"}])
    assert str(report).startswith("Degree of underspecification 2")
    assert report.top_features()[0][0] in str(report)
    in_domain = fitted.diagnose(data.X_val, data.y_val, X_unlabeled=data.X)
    assert in_domain.degree == 1


@given(st.integers(0, 1000), st.integers(1, 8))
def test_the_rival_set_is_as_large_as_an_exhaustive_search_finds(seed, n_members):
    rng = np.random.default_rng(seed)
    fits, distinct = rng.random(n_members) < 0.8, np.triu(rng.random((n_members, n_members)) < 0.6)

    def is_valid(members):
        return fits[list(members)].all() and all(distinct[p] for p in combinations(members, 2))

    subsets = (s for size in range(n_members + 1) for s in combinations(range(n_members), size))
    rivals = largest_rival_set(fits, distinct | distinct.T)
    assert is_valid(rivals)
    assert len(rivals) == max(len(subset) for subset in subsets if is_valid(subset))


def test_features_take_the_names_given_and_a_lone_member_is_no_rival():
    data, fitted, report = diagnosed(1)
    assert not report.table["rival"].any()
    rows = {"X_val": data.X_val, "y_val": data.y_val, "X_unlabeled": data.X_unlabeled}
    renamed = fitted.diagnose(**rows, feature_names=data.X.columns.str.upper())
    assert renamed.top_features()[0] == [name.upper() for name in report.top_features()[0]]
    with pytest.raises(ValueError, match=f"list of {data.X.shape[1]} names"):
        fitted.diagnose(**rows, feature_names=["a"])


def test_the_summary_admits_when_no_member_fits():
    summary = str(replace(diagnosed(1)[2], rivals=()))
    assert "no member is as accurate as the baseline" in summary
