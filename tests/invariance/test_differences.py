"""The trials' statistic, against fits of a curve to each environment and under its null."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss

from skunderspec.invariance import _differences
from skunderspec.invariance._differences import Outcomes, measure_differences


def environments(kind, slopes, seed, n_rows=600, sigma=0.0):
    """Outputs that each environment's labels follow with its own slope and intercept."""
    rng, found = np.random.default_rng(seed), []
    for site, slope in enumerate(slopes):
        outputs = 1.5 * rng.normal(size=(n_rows, 3 if kind == "classes" else 1))
        truth = slope * outputs + rng.normal(size=outputs.shape[1])
        if kind == "classes":
            y = (softmax(truth, axis=1).cumsum(axis=1) < rng.random((n_rows, 1))).sum(axis=1)
        else:
            y = truth[:, 0] + rng.logistic(size=n_rows)
        weights = rng.lognormal(0, sigma, n_rows)
        y = (y > 0) * 1 if kind == "binary" else y
        found.append(Outcomes(outputs, y, weights, np.ones(n_rows), np.full(n_rows, site)))
    return found


def measure(rows):
    return measure_differences(Outcomes(*map(np.concatenate, zip(*rows, strict=True))))


KINDS = pytest.mark.parametrize("kind", ["binary", "classes", "values"])


@pytest.mark.parametrize("kind", ["binary", "values"])
def test_undamped_it_is_the_likelihood_ratio_of_a_curve_for_each_environment(kind, monkeypatch):
    monkeypatch.setattr(_differences, "_DAMPING", 1e-9 * np.eye(4))
    rows = environments(kind, [0.85, 1, 1.15], seed=0, n_rows=6000)
    outputs, y, weights, *_ = map(np.concatenate, zip(*rows, strict=True))
    sites = np.eye(3).repeat(6000, axis=0)
    if kind == "binary":
        curves = _differences._class_terms(outputs.T, weights)[:, 1].T
    else:
        curves = _differences._value_terms(outputs.T, weights).T

    def deviance(*blocks):
        X = np.hstack(blocks)
        if kind == "values":
            return len(y) * np.log(1 - LinearRegression().fit(X, y).score(X, y))
        model = LogisticRegression(C=1e6, solver="newton-cholesky", fit_intercept=False).fit(X, y)
        return 2 * log_loss(y, model.predict_proba(X), normalize=False)

    shared, own = deviance(sites, curves), deviance(sites, *(curves * s[:, None] for s in sites.T))
    found = measure(rows)
    assert found.expected == pytest.approx(6, abs=1e-3)
    assert found.statistic == pytest.approx(shared - own, rel=0.05)
    assert found.explained == pytest.approx(deviance(sites) - shared, rel=1e-3)


@KINDS
@pytest.mark.parametrize("sigma", [0, 1.5], ids=["equal weights", "log-normal weights"])
def test_the_level_holds_where_only_the_intercepts_differ(kind, sigma):
    draws = (environments(kind, [1] * 4, seed, 300, sigma) for seed in range(100))
    p_values = np.array([measure(rows).p_value for rows in draws])
    assert (p_values < 0.05).sum() <= 10
    assert 0.35 < p_values.mean() < 0.65


@KINDS
def test_a_weaker_model_hides_its_differences_from_the_statistic_but_not_from_the_size(kind):
    rows = environments(kind, [0.2, 0.6], seed=0, n_rows=20_000)
    rng = np.random.default_rng(0)
    blurred = [r._replace(outputs=r.outputs + 2 * rng.normal(size=r.outputs.shape)) for r in rows]
    strong, weak = measure(rows), measure(blurred)
    assert weak.statistic < 0.35 * strong.statistic
    assert weak.size() > 0.5 * strong.size()


@KINDS
@given(seed=st.integers(0, 1000), scale=st.sampled_from([0.0, 1e-9, 1.0, 1e4]))
def test_any_outputs_and_any_order_give_a_probability(kind, seed, scale):
    rows = [r._replace(outputs=scale * r.outputs) for r in environments(kind, [0, 9], seed, 25)]
    found = measure(rows)
    assert 0 <= found.p_value <= 1
    assert measure(rows[::-1]).statistic == pytest.approx(found.statistic, 0.1, 0.1)


@pytest.mark.parametrize("cause", ["flips", "temperature", "shortcut"])
@pytest.mark.parametrize("binary_features", [False, True])
def test_only_a_shortcut_goes_beyond_noise(cause, binary_features):
    rng, sites = np.random.default_rng(0), np.arange(30_000) % 3
    a, b = rng.normal(size=(2, 30_000, 1))
    a, b = (np.sign(a), np.sign(b)) if binary_features else (a, b)
    change = 1 - 0.2 * sites[:, None]
    logits = {"temperature": change * (a + 2 * b), "shortcut": a + 2 * change * b}
    y = rng.logistic(size=30_000) < logits.get(cause, a + 2 * b)[:, 0]
    y ^= rng.random(30_000) < 0.05 * sites * (cause == "flips")
    ones = np.ones(30_000)
    found = measure_differences(Outcomes(a + 1.8 * b, y * 1, ones, ones, sites), a)
    assert found.p_value < 1e-10
    assert (
        found.beyond_noise.p_value < 1e-6
        if cause == "shortcut"
        else found.beyond_noise.p_value > 0.01
    )


def test_the_spread_of_the_gain_is_that_of_the_known_error_variances():
    rng, sites = np.random.default_rng(0), np.arange(30_000) % 3
    (cause, error, noise), spreads = rng.normal(size=(3, 30_000)), np.array([0.3, 1, 3])
    y, ones = cause + error, np.ones(30_000)
    plain = (cause + y + spreads[sites] * noise)[:, None] / 2
    found = measure_differences(Outcomes(plain, y, ones, ones, sites), cause[:, None])
    assert found.gain_spread == pytest.approx(np.log1p(spreads**-2).std(), abs=0.03)


@pytest.mark.parametrize("cause", ["a default class", "the next class", "shortcut"])
def test_confusing_particular_classes_is_noise_too(cause):
    rng, sites = np.random.default_rng(0), np.arange(9000) % 3
    logits, marker = 3 * rng.normal(size=(9000, 3)), rng.normal(size=(9000, 1)) * [2, 0, 0]
    change = 1 - 0.4 * sites[:, None] * (cause == "shortcut")
    y = (logits + change * marker + rng.gumbel(size=logits.shape)).argmax(axis=1)
    wrong = {"a default class": 0, "the next class": (y + 1) % 3}.get(cause, y)
    y, ones = np.where(rng.random(9000) < 0.15 * sites, wrong, y), np.ones(9000)
    other = logits if cause == "shortcut" else (logits[:, [1]] - logits[:, [2]]) * [0, 0.5, -0.5]
    found = measure_differences(Outcomes((logits + marker) / 2, y, ones, ones, sites), other)
    assert found.p_value < 1e-6
    assert (found.beyond_noise.p_value < 0.002) == (cause == "shortcut")
