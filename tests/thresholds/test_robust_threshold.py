"""The function of scores, against naive formulas and simulations whose truth is known."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit
from sklearn.metrics import precision_score, recall_score

from skunderspec._evidence import count_evidence
from skunderspec.exceptions import EnvironmentWarning
from skunderspec.thresholds import _one_site, highest_confidence, robust_threshold

TARGETS = {"sensitivity": 0.9, "specificity": 0.9, "ppv": 0.6, "npv": 0.9}
ONE_ANSWER = pytest.mark.filterwarnings("ignore:The threshold for .* calls every given row")


def draw(n_sites=9, n_rows=300, seed=0):
    """Events score 2 higher than the rest, and each site adds an offset."""
    rng = np.random.default_rng(seed)
    sites, y = np.repeat(np.arange(n_sites), n_rows), rng.random(n_sites * n_rows) < 0.3
    return y, rng.normal(2 * y + rng.normal(0, 0.3, n_sites)[sites]), sites


Y, SCORES, SITES = draw()


def threshold(y=Y, scores=SCORES, **options):
    return robust_threshold(y, scores, **options).threshold


def binomial_threshold(event_scores, confidence):
    n = len(event_scores)
    chances = stats.binom.sf(np.arange(n + 1) - 1, n, 0.9)
    return np.sort(event_scores)[-np.flatnonzero(chances <= 1 - confidence)[0]]


@pytest.mark.parametrize(("n_sites", "rank"), [(9, 1), (18, 1), (19, 2), (50, 5)])
def test_it_is_an_order_statistic_of_the_sites_own_thresholds(n_sites, rank):
    y, scores, sites = draw(n_sites, 100)
    own = [binomial_threshold(scores[y & (sites == site)], 0.5) for site in range(n_sites)]
    result = robust_threshold(y, scores, groups=sites)
    assert result.table["own_threshold"].tolist() == own
    assert result.threshold == sorted(own)[rank - 1]
    assert result.n_environments == n_sites


@pytest.mark.parametrize("confidence", [0.5, 0.9, 0.99])
def test_without_groups_it_is_the_binomial_tolerance_limit(confidence):
    assert threshold(confidence=confidence) == binomial_threshold(SCORES[Y], confidence)


@pytest.mark.parametrize("metric", TARGETS)
def test_the_price_is_scikit_learns_measures(metric):
    weights = np.random.default_rng(0).uniform(1, 2, len(Y))
    options = {"metric": metric, "target": TARGETS[metric], "sample_weight": weights}
    result = robust_threshold(Y, expit(SCORES), groups=SITES, **options)
    at = SITES == 4
    flagged = expit(SCORES[at]) >= result.threshold
    expected = [
        score(Y[at], flagged, pos_label=label, sample_weight=weights[at])
        for score in (recall_score, precision_score)
        for label in (True, False)
    ]
    assert_allclose(result.table.loc[4, list(TARGETS)], expected)
    assert result.table.loc[4, "n_events"] == Y[at].sum()
    assert result.summary.loc[metric, "lowest"] >= TARGETS[metric]
    assert result.summary.loc["flagged", "median"] == result.table["flagged"].median()


@pytest.mark.parametrize(("metric", "mirror"), [("specificity", "sensitivity"), ("npv", "ppv")])
@pytest.mark.parametrize("new", [None, SCORES[:500] + 0.2])
def test_two_measures_are_those_of_the_other_class(metric, mirror, new):
    options, negated = {"groups": SITES, "target": 0.85}, None if new is None else -new
    ours = threshold(metric=metric, y_score_new=new, **options)
    other = threshold(~Y, -SCORES, metric=mirror, y_score_new=negated, **options)
    assert np.array_equal(ours > SCORES, other <= -SCORES)


@pytest.mark.parametrize("n_rows", [15, 300])
@ONE_ANSWER
@pytest.mark.filterwarnings("ignore::skunderspec.exceptions.EnvironmentWarning")
def test_new_sites_reach_the_target_as_often_as_promised(n_rows):
    trials = (draw(9, n_rows, seed) for seed in range(40))
    found = np.array([threshold(y, s, groups=sites, confidence=0.8) for y, s, sites in trials])
    met = stats.norm.sf(found - 2 - stats.norm.ppf(0.1), scale=0.3).mean()
    assert 0.78 <= met <= (0.9 if n_rows == 300 else 1)


@pytest.mark.parametrize(("metric", "n_new"), [("sensitivity", 300), ("specificity", 60)])
def test_the_new_sites_scores_keep_the_promise_and_cost_less(metric, n_new):
    """Sites differ in their patients alone, and the scores are the true log odds."""
    grid, met, price = stats.norm.ppf(np.linspace(0.001, 0.999, 500)), [], []
    for rng in map(np.random.default_rng, range(40)):
        means, sites = rng.normal(-0.5, 1, 10), np.arange(2700) % 9
        scores, new = rng.normal(means[sites], 1.5), rng.normal(means[9], 1.5, n_new)
        y, x = rng.logistic(size=2700) < scores, means[9] + 1.5 * grid
        options = {"groups": sites, "metric": metric}
        cuts = [[threshold(y, scores, y_score_new=given, **options)] for given in (new, None)]
        both = (x >= cuts) @ expit(x) / expit(x).sum(), (x < cuts) @ expit(-x) / expit(-x).sum()
        own, other = both if metric == "sensitivity" else both[::-1]
        met.append(own[0] >= 0.9)
        price.append(other)
    with_scores, without = np.mean(price, axis=0)
    assert np.mean(met) >= 0.85
    assert with_scores > without + 0.05


def test_the_new_sites_scores_may_be_in_any_units():
    new = SCORES[SITES == 0] - 0.5
    plain = threshold(groups=SITES, y_score_new=new)
    points = threshold(Y, 600 + 40 * SCORES, groups=SITES, y_score_new=600 + 40 * new)
    assert points == pytest.approx(600 + 40 * plain)
    risk = threshold(Y, expit(SCORES), groups=SITES, y_score_new=expit(new))
    assert risk == pytest.approx(expit(plain))
    with pytest.raises(ValueError, match="were probabilities"):
        threshold(Y, expit(SCORES), groups=SITES, y_score_new=100 * expit(new))


@pytest.mark.parametrize(("n_events", "confidence"), [(2, 0.5), (5, 0.5), (3, 0.9), (15, 0.9)])
def test_the_bound_for_few_events_is_exact_where_log_f_is_linear(n_events, confidence):
    scores = -np.random.default_rng(0).exponential(size=(20_000, n_events))
    factor = _one_site._range_factor(n_events, 0.9, confidence)
    missed = np.exp(scores.max(axis=1) - factor * np.ptp(scores, axis=1))
    assert np.mean(missed <= 0.1) == pytest.approx(confidence, abs=0.01)


def test_a_useless_model_is_not_passed_by_trying_many_thresholds():
    passed, each = 0, np.arange(1000)
    for rng in map(np.random.default_rng, range(100)):
        rows = _one_site.Rows(-each, rng.random(1000) < 0.49, np.ones(1000), each)
        passed += _one_site.precision_threshold(rows, 0.5, 0.9) < np.inf
    assert passed <= 10


@pytest.mark.parametrize(("n_sites", "allowed"), [(1, 0.5), (3, 0.75), (8, 0.888)])
def test_too_few_sites_are_refused_with_what_they_allow(n_sites, allowed):
    with pytest.raises(ValueError, match=rf"at least 9 known sites.* Pass confidence={allowed},"):
        threshold(groups=SITES % n_sites)
    for confidence in allowed, highest_confidence(n_sites):
        result = robust_threshold(Y, SCORES, groups=SITES % n_sites, confidence=confidence)
        assert result.threshold == result.table["own_threshold"].min()


def test_a_site_with_no_event_does_not_count():
    y, scores = np.r_[Y, [False] * 50], np.r_[SCORES, SCORES[:50] + 0.01]
    sites = np.r_[SITES, [9] * 50]
    with pytest.warns(EnvironmentWarning, match="Environment 9 has too few positive cases"):
        result = robust_threshold(y, scores, groups=sites)
    assert (result.threshold, result.n_environments) == (threshold(groups=SITES), 9)
    with pytest.raises(ValueError, match=r"only 8 of the 9 have enough positive cases.*=0\.888"):
        threshold(y, scores, groups=sites.clip(1))
    with pytest.raises(ValueError, match=r"at 1 of the 10 known sites .* confidence=0\.818"):
        threshold(y, scores, groups=sites, metric="ppv", target=0.5)


def test_a_small_sites_threshold_is_too_high_as_often_as_too_low():
    y, scores, _ = draw(1, 6000)
    sites = np.empty(6000, dtype=int)
    for rows, size in (y, 3), (~y, 7):
        sites[rows] = np.arange(rows.sum()) // size % (y.sum() // 3)
    own = robust_threshold(y, scores, groups=sites).table["own_threshold"]
    assert own.median() == pytest.approx(np.quantile(scores[y], 0.1), abs=0.1)


def test_one_event_promises_nothing_but_flagging_all():
    with pytest.warns(UserWarning, match="calls every given row positive"):
        assert threshold([0, 0, 0, 1], [0.1, 0.2, 0.3, 0.9]) == -np.inf


def test_a_patient_counts_once():
    y, scores, _ = draw(1, 200)
    visits = np.repeat(scores, 20) + np.random.default_rng(0).normal(0, 1e-6, 4000)
    told = threshold(np.repeat(y, 20), visits, clusters=np.repeat(np.arange(200), 20))
    assert told == pytest.approx(threshold(y, scores), abs=1e-4)
    assert told < threshold(np.repeat(y, 20), visits) - 0.05


@given(st.integers(0, 10_000), st.sampled_from(list(TARGETS)), st.booleans())
def test_weights_equal_repeats_at_any_scale_and_in_any_order(seed, metric, by_site):
    y, scores, sites = draw(3, 400, seed)
    rng = np.random.default_rng(seed)
    counts = rng.integers(4, size=len(y))
    repeats = rng.permutation(np.repeat(np.arange(len(y)), counts))

    def flagged(rows, **options):
        groups = sites[rows] if by_site else None
        options |= {"metric": metric, "target": TARGETS[metric], "confidence": 0.75}
        return scores >= threshold(y[rows], scores[rows], groups=groups, **options)

    expected = flagged(repeats)
    for scale in 1, 1e-6:
        assert np.array_equal(flagged(slice(None), sample_weight=scale * counts), expected)


@given(st.integers(0, 10_000))
def test_the_running_count_is_the_evidence_of_the_first_rows(seed):
    rng = np.random.default_rng(seed)
    units, weights = rng.integers(6, size=20), rng.uniform(0.1, 5, 20)
    expected = [count_evidence(units[:n], weights[:n]) for n in range(1, 21)]
    assert_allclose(_one_site._running_count(units, weights), expected)


@ONE_ANSWER
@given(st.integers(0, 10_000), st.sampled_from(["sensitivity", "specificity"]), st.booleans())
def test_tied_scores_fall_on_the_safe_side(seed, metric, with_new):
    """As a small forest's are, with some of exactly 0 and 1."""
    y, scores, sites = draw(9, 100, seed)
    p, at = np.round(5 * expit(2 * scores - 2)) / 5, sites == 0
    new = p[at] if with_new else None
    result = robust_threshold(y, p, groups=sites, metric=metric, y_score_new=new)
    flagged = p[at] >= result.threshold
    found = {"sensitivity": flagged[y[at]].mean(), "specificity": 1 - flagged[~y[at]].mean()}
    assert found[metric] >= 0.9
    assert_allclose(result.table.loc[0, list(found)], list(found.values()), atol=1e-12)


def test_the_positive_class_may_be_named_in_any_way():
    names, p = np.where(Y, "disease", "healthy"), expit(SCORES)
    expected = threshold(Y, p)
    assert threshold(names, p, pos_label="disease") == expected
    assert threshold(names, pd.Series(p, name="disease")) == expected
    assert threshold(names, np.c_[p, 1 - p], pos_label="disease") == pytest.approx(expected)
    assert threshold(1 - Y, p, pos_label=0) == expected
    with pytest.raises(ValueError, match="seem to be another's"):
        threshold(names, p)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "recall"}, "metric must be 'sensitivity' or"),
        ({"target": 90}, "strictly between 0 and 1; got 90"),
        ({"pos_label": 2}, "pos_label must be one of"),
        ({"y": np.ones(len(Y))}, "only one class"),
        ({"y": SITES % 3, "scores": np.eye(3)[SITES % 3]}, "Only binary"),
        ({"y_score_new": SCORES}, "no groups"),
        (
            {"groups": SITES, "y_score_new": SCORES - 9, "metric": "ppv", "target": 0.6},
            "No threshold gives 60% PPV with 90% confidence at the new site",
        ),
        ({"groups": np.arange(len(Y))}, "looks like a row id"),
        ({"metric": "ppv", "target": 0.9999}, "No threshold is shown to give 99.99% PPV"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        threshold(**options)


def test_the_result_prints_its_promise_and_can_be_saved():
    result = robust_threshold(Y, SCORES, groups=np.array(list("abcdefghi"))[SITES])
    assert "gives 90% sensitivity with 90% confidence at a new site" in str(result)
    assert f"{result.table['specificity'].median():.3f}" in str(result)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(result)).table, result.table)
