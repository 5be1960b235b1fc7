"""Every metric takes labels, containers and weights as users hold them."""

from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import make_scorer

from skunderspec import metrics
from skunderspec.metrics import expected_calibration_error as ece

RNG = np.random.default_rng(0)
P = RNG.uniform(0.02, 0.98, 120).astype(np.float16).astype(float)
Y = (RNG.random(120) < P**1.5).astype(int)
SITES = np.arange(120) % 2

ESTIMATES = {
    "ece": ece,
    "quantile ece": partial(ece, strategy="quantile"),
    "class-wise ece": partial(ece, kind="class_wise"),
    "mmce": metrics.maximum_mean_calibration_error,
    "gaussian mmce": partial(metrics.maximum_mean_calibration_error, kernel="gaussian"),
    "smooth ece": metrics.smooth_calibration_error,
    "slope": metrics.calibration_slope,
    "intercept": metrics.calibration_intercept,
    "brier": metrics.brier_decomposition,
    "net benefit": partial(metrics.net_benefit, threshold=[0.2, 0.6], prevalence=0.1),
}
SEEDED = {"n_resamples": 20, "random_state": 0}
EVERY = ESTIMATES | {
    "clove": partial(metrics.clove_error, groups=SITES),
    "worst auc": partial(metrics.environment_score, groups=SITES, metric="auc"),
    "worst ppv": partial(metrics.environment_score, groups=SITES, metric="ppv", threshold=0.4),
    "report": partial(metrics.environment_report, groups=SITES, threshold=0.4, **SEEDED),
    "forecast": partial(metrics.environment_forecast, groups=np.arange(120) % 3),
    "calibration test": partial(metrics.calibration_test, **SEEDED),
    "invariance test": lambda *a, **k: metrics.invariance_test(*a, groups=SITES, **SEEDED, **k)[:2],
}
every_metric = pytest.mark.parametrize("metric", EVERY.values(), ids=EVERY)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@every_metric
def test_labels_and_containers_do_not_matter(metric):
    shuffled = RNG.permutation(120)
    both = np.c_[1 - P, P]
    variants = [
        *((np.array(pair)[Y], P) for pair in (["no", "yes"], [5, 7], [-1, 1], [False, True])),
        (Y.astype(np.int32), P.astype(np.float16)),
        (Y.astype(float), P[:, None]),
        (Y.tolist(), both.tolist()),
        (pd.Series(Y, index=shuffled), pd.DataFrame(both)),
        (pd.Series(np.array(["no", "yes"])[Y], dtype="category"), pd.Series(P, index=shuffled)),
        (pd.Series(Y, dtype="Int64"), pd.Series(P, dtype="Float64")),
        (pl.Series(Y), pl.DataFrame(both)),
        (read_only(Y), read_only(P)),
    ]
    expected = metric(Y, P)
    for y, p in variants:
        np.testing.assert_allclose(metric(y, p, sample_weight=read_only(np.ones(120))), expected)


@every_metric
def test_the_positive_class_can_be_named(metric):
    y, expected = np.array(["well", "ill"])[Y], metric(Y, P)
    np.testing.assert_allclose(metric(y, P, pos_label="ill"), expected)
    np.testing.assert_allclose(metric(y, np.c_[P, 1 - P], pos_label="ill"), expected)
    np.testing.assert_allclose(metric(y, np.c_[1 - P, P], labels=["well", "ill"]), expected)


@every_metric
def test_a_risk_of_the_first_class_is_refused_until_it_is_named(metric):
    for names in (["well", "ill"], [2, 1]):
        with pytest.raises(ValueError, match=r"seem to be another's.*pos_label"):
            metric(np.array(names)[Y], P)


def test_a_reversed_model_of_a_known_class_is_measured_as_it_is():
    expected = ece(Y, 1 - P)
    assert expected > 0.3
    assert ece(np.array(["ill", "well"])[Y], 1 - P, pos_label="well") == expected
    assert ece(np.array(["ill", "well"])[Y], pd.Series(1 - P, name="well")) == expected


@every_metric
def test_the_scale_of_the_weights_does_not_matter(metric):
    weights = 1 + np.arange(120) % 5
    small, large = (metric(Y, P, sample_weight=weights * scale) for scale in (1e-9, 1e9))
    np.testing.assert_allclose(small, large, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize(
    "narrow",
    [
        lambda p: p.astype(np.float32),
        lambda p: p.astype(np.float32).tolist(),
        lambda p: p.astype(np.float16),
        lambda p: pd.DataFrame(np.c_[1 - p, p].astype(np.float16)),
        lambda p: torch.tensor(p, dtype=torch.bfloat16),
    ],
)
def test_a_risk_of_low_precision_reaches_the_edge_that_it_stands_for(narrow):
    y, one = np.r_[np.arange(100) < 75, np.arange(100) < 55], np.zeros(200)
    for risks in ([0.6, 0.7], [0.0, 0.1], [0.8, 0.9]):
        p, options = np.repeat(risks, 100), {"threshold": risks[1]}
        for metric in (
            partial(ece, n_bins=10),
            partial(metrics.net_benefit, **options),
            partial(metrics.environment_score, groups=one, n_bins=10),
            partial(metrics.environment_score, groups=one, metric="sensitivity", **options),
        ):
            assert metric(y, narrow(p)) == pytest.approx(metric(y, p), abs=0.002)
    p = narrow(np.repeat([0.6, 0.7], 100))
    row = metrics.environment_report(y, p, groups=one, n_bins=10, threshold=0.7, n_resamples=0)
    assert row[["ece", "ppv"]].iloc[0].tolist() == pytest.approx([0.15, 0.55], abs=0.002)


def test_a_bin_holds_its_lower_edge_though_the_product_rounds_down():
    assert ece([1, 0], [0.28, 0.29], n_bins=100) == pytest.approx((0.72 + 0.29) / 2)


@pytest.mark.parametrize("metric", ESTIMATES.values(), ids=ESTIMATES)
@pytest.mark.parametrize("n_classes", [2, 3])
def test_integer_weights_equal_repeated_rows(metric, n_classes):
    rng = np.random.default_rng(1)
    y, p = rng.integers(n_classes, size=90), rng.dirichlet(np.ones(n_classes), 90)
    counts = rng.integers(4, size=90)
    rows = rng.permutation(np.repeat(np.arange(90), counts))
    for scale in (1, 0.1):
        np.testing.assert_allclose(
            metric(y, p, sample_weight=scale * counts), metric(y[rows], p[rows])
        )


@every_metric
@pytest.mark.parametrize(
    ("y", "p", "options", "message"),
    [
        (Y, 4 * P - 2, {}, "between 0 and 1.*not logits"),
        (Y, np.r_[np.nan, P[1:]], {}, "NaN in 1 of"),
        (Y, np.r_[np.inf, P[1:]], {}, "between 0 and 1"),
        (Y, np.c_[P, P], {}, "must sum to 1"),
        (Y[1:], P, {}, "inconsistent"),
        (np.r_[np.nan, Y[1:]], P, {}, "missing.*1 row"),
        (np.arange(120) % 3, P, {}, "3 classes"),
        (Y, P, {"pos_label": "yes"}, "pos_label must be one of"),
        (Y, P, {"labels": [0, 2]}, "does not know: 1"),
        (Y, P, {"labels": [0, 1, 2]}, "labels must name each"),
        (Y, P, {"sample_weight": -P}, "negative"),
    ],
)
def test_bad_input_is_named(metric, y, p, options, message):
    with pytest.raises(ValueError, match=message):
        metric(y, p, **options)


@pytest.mark.parametrize(
    ("name", "parameter", "value"),
    [
        ("ece", "n_bins", 0),
        ("ece", "strategy", "equal"),
        ("ece", "kind", "top"),
        ("mmce", "kernel", "rbf"),
        ("mmce", "bandwidth", 0),
        ("mmce", "squared", "yes"),
        ("smooth ece", "bandwidth", -1),
        ("worst auc", "aggregate", "max"),
        ("worst auc", "metric", "ace"),
        ("report", "confidence_level", 95),
        ("report", "threshold", 1),
        ("forecast", "task", "numeric"),
        ("forecast", "confidence_level", 0),
        ("net benefit", "prevalence", 1),
        ("net benefit", "standardized", "yes"),
        ("report", "n_resamples", -1),
        ("report", "random_state", "seed"),
        ("calibration test", "n_resamples", 0),
    ],
)
def test_parameters_are_checked(name, parameter, value):
    with pytest.raises(ValueError, match=f"{parameter} must be"):
        EVERY[name](Y, P, **{parameter: value})


def test_one_class_is_enough_when_it_is_clear_which():
    p = [0.2, 0.2]
    assert ece([1, 1], p) == ece(["b", "b"], p, pos_label="b") == pytest.approx(0.8)
    assert ece([-1, -1], p) == ece(["a", "a"], p, pos_label="b") == pytest.approx(0.2)
    assert ece(["a", "a"], p, labels=["a", "b"]) == pytest.approx(0.2)
    with pytest.raises(ValueError, match="either class"):
        ece(["a", "a"], p)


def test_a_class_may_be_absent():
    p = [[0.6, 0.3, 0.1], [0.1, 0.1, 0.8]]
    assert ece([0, 2], p) == ece(["a", "c"], p, labels=["a", "b", "c"]) == pytest.approx(0.3)
    with pytest.raises(ValueError, match="from 0 or from 1"):
        ece([1, 2], p)
    with pytest.raises(ValueError, match=r"labels=estimator\.classes_"):
        ece(["a", "c"], p)


def test_make_scorer_takes_the_metrics():
    y = np.array(["no", "yes"])[Y]
    model = LogisticRegression().fit(P[:, None], y)
    scorer = make_scorer(ece, response_method="predict_proba", greater_is_better=False)
    assert scorer(model, P[:, None], y) == -ece(y, model.predict_proba(P[:, None]))


@every_metric
def test_columns_are_matched_by_name(metric):
    p = np.random.default_rng(0).dirichlet([1, 1, 1], 120)
    y = np.where(np.arange(120) % 5, p.argmax(axis=1), Y)
    levels = np.array(["low", "medium", "high"])
    expected = metric(levels[y], p[:, np.argsort(levels)])
    np.testing.assert_allclose(metric(levels[y], pd.DataFrame(p, columns=levels)), expected)
    y, expected = np.array(["well", "ill"])[Y], metric(Y, P)
    np.testing.assert_allclose(metric(y, pd.Series(P, name="ill")), expected)
    named = pd.DataFrame({"well": 1 - P, "ill": P})
    np.testing.assert_allclose(metric(y, named, pos_label="ill"), expected)
    np.testing.assert_allclose(metric(Y, pd.DataFrame({"1": P, "0": 1 - P})), expected)
    with pytest.raises(ValueError, match="named for the class 'well', but pos_label is 'ill'"):
        metric(y, named["well"], pos_label="ill")


@every_metric
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_with_gradients_or_low_precision(metric, dtype):
    y, p, weights = (torch.tensor(v, dtype=dtype, requires_grad=True) for v in (1.0 * Y, P, P))
    plain = p.detach().double().numpy()
    expected = metric(Y, plain, sample_weight=plain)
    np.testing.assert_allclose(metric(y, p, sample_weight=weights), expected)
    np.testing.assert_allclose(metric(y, list(p), sample_weight=weights), expected)


@pytest.mark.parametrize("name", ["worst ppv", "report", "forecast"])
def test_environments_may_have_several_columns(name):
    hospital, year = np.array(["north", "south"])[SITES], 2020 + np.arange(120) // 60
    found = EVERY[name](Y, P, groups=pd.DataFrame({"hospital": hospital, "year": year}))
    np.testing.assert_allclose(found, EVERY[name](Y, P, groups=10_000 * SITES + year))
