from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk
from sklearn.exceptions import UndefinedMetricWarning

from skunderspec.metrics import environment_report, net_benefit

RISKS = [0, 0.1, 0.2, 0.2, 0.3, 0.4, 0.5, 0.7, 0.8, 1]
LABELS = [0, 0, 1, 0, 0, 1, 0, 1, 1, 0]


def test_known_values():
    model, everyone = partial(net_benefit, LABELS, RISKS), partial(net_benefit, LABELS, [1] * 10)
    assert model(threshold=[0, 0.2, 0.5]) == pytest.approx([0.4, 0.3, 0])
    assert everyone(threshold=[0, 0.2, 0.5]) == pytest.approx([0.4, 0.25, -0.2])
    assert model(threshold=0.2, standardized=True) == pytest.approx(0.75)
    assert model(threshold=0.2, prevalence=0.1) == pytest.approx(-0.05)
    assert model(threshold=0.2, prevalence=0.1, standardized=True) == pytest.approx(-0.5)
    assert everyone(threshold=0.2, prevalence=0.1) == pytest.approx(-0.125)
    assert type(model(threshold=0.2)) is float


@given(st.integers(0, 1000), st.lists(st.sampled_from(RISKS[:-1]), min_size=1, max_size=5))
def test_any_thresholds_match_the_formula(seed, thresholds):
    rng = np.random.default_rng(seed)
    y, p, weights = rng.integers(2, size=30), rng.choice(RISKS, 30), rng.gamma(1, size=30)
    expected = [np.average((p >= t) * (y - t) / (1 - t), weights=weights) for t in thresholds]
    found = net_benefit(y, p.astype(np.float32), threshold=thresholds, sample_weight=weights)
    np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize("threshold", [1, -0.1, 20, np.nan, None, "0.2", True, [0.2, 1], [], [[0]]])
def test_a_threshold_must_be_a_probability_below_one(threshold):
    with pytest.raises(ValueError, match="threshold must be"):
        net_benefit(LABELS, RISKS, threshold=threshold)


def test_too_many_thresholds_are_refused():
    with pytest.raises(ValueError, match="1 to 100,000"):
        net_benefit(LABELS, RISKS, threshold=np.zeros(100_001))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_one_class_has_a_plain_net_benefit_only():
    assert net_benefit([0, 0], [0.1, 0.9], threshold=0.5) == -0.5
    for options in ({"standardized": True}, {"prevalence": 0.1}):
        with pytest.warns(UndefinedMetricWarning, match="same outcome"):
            assert np.isnan(net_benefit([0, 0], [0.1, 0.9], threshold=0.5, **options))


def test_the_report_at_a_threshold_matches_scikit_learn_and_a_plain_bootstrap():
    rng = np.random.default_rng(0)
    p = rng.uniform(0.01, 0.99, 500)
    y, treated = rng.random(500) < p, p >= 0.3

    def measures(weights):
        tn, fp, fn, tp = sk.confusion_matrix(y, treated, sample_weight=weights).ravel()
        shares = [tp / (tp + fn), tn / (tn + fp), tp / (tp + fp), tn / (tn + fn)]
        return [*shares, (tp - fp * 3 / 7) / 500]

    row = environment_report(y, p, groups=np.zeros(500), threshold=0.3, random_state=0).iloc[0]
    names = ["sensitivity", "specificity", "ppv", "npv", "net_benefit"]
    np.testing.assert_allclose(row[names], measures(None))
    draws = [measures(counts) for counts in rng.multinomial(500, np.full(500, 0.002), 400)]
    ends = [row[[f"{name}_{end}" for name in names]] for end in ("low", "high")]
    np.testing.assert_allclose(ends, np.quantile(draws, [0.025, 0.975], axis=0), atol=0.015)
