"""Each fast formula against a naive one, or against scikit-learn."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.special import expit, logit
from scipy.stats import norm
from sklearn.calibration import calibration_curve
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss

from skunderspec.metrics import (
    brier_decomposition,
    calibration_intercept,
    calibration_slope,
    smooth_calibration_error,
)
from skunderspec.metrics import expected_calibration_error as ece
from skunderspec.metrics import maximum_mean_calibration_error as mmce

probabilities = st.floats(0, 1) | st.sampled_from([0, 0.25, 0.5, 1])
weighted_rows = st.lists(
    st.tuples(st.booleans(), probabilities, st.floats(0.01, 100)), min_size=1, max_size=40
).map(lambda rows: [np.array(column) for column in zip(*rows, strict=True)])


def overconfident(n=500, seed=0):
    rng = np.random.default_rng(seed)
    p = rng.uniform(0.01, 0.99, n)
    return rng.random(n) < expit(0.6 * logit(p) + 0.3), p, rng.uniform(0.1, 3, n)


def test_a_probability_of_one_lies_in_the_last_bin():
    assert ece([1, 0], [0.95, 1], n_bins=10) == pytest.approx(0.475)


@pytest.mark.parametrize("metric", [ece, mmce, smooth_calibration_error])
@pytest.mark.parametrize("two_columns", [False, True])
def test_a_calibrated_constant_has_no_error(metric, two_columns):
    y, p = np.arange(1000) < 100, np.full(1000, 0.1)
    assert metric(y, np.c_[1 - p, p] if two_columns else p) == pytest.approx(0, abs=1e-12)


def test_two_classes_mean_the_positive_class_and_not_the_top_label():
    y, p = np.r_[np.arange(500) < 175, np.arange(500) < 475], np.repeat([0.2, 0.8], 500)
    assert ece(y, p) == ece(y, np.c_[1 - p, p]) == pytest.approx(0.15)
    assert ece(y, p, kind="top_label") == pytest.approx(0, abs=1e-12)


@given(weighted_rows, st.integers(1, 20))
def test_ece_equals_a_loop_over_bins(rows, n_bins):
    y, p, w = rows
    bins = np.array([min(int(value * n_bins), n_bins - 1) for value in p])
    gaps = [abs(np.sum((w * (y - p))[bins == b])) for b in range(n_bins)]
    assert ece(y, p, n_bins=n_bins, sample_weight=w) == pytest.approx(sum(gaps) / w.sum())


def test_quantile_bins_are_scikit_learns():
    y, p, _ = overconfident()
    observed, predicted = calibration_curve(y, p, n_bins=10, strategy="quantile")
    assert ece(y, p, n_bins=10, strategy="quantile") == pytest.approx(
        np.abs(observed - predicted).mean()
    )


def test_quantile_bins_keep_ties_together():
    assert ece([0, 0, 1, 1], [0.5] * 4, n_bins=4, strategy="quantile") == 0


@pytest.mark.parametrize("metric", [ece, mmce, smooth_calibration_error])
def test_the_kinds_reduce_to_two_classes(metric):
    rng = np.random.default_rng(0)
    y, p = rng.integers(3, size=200), rng.dirichlet([1, 1, 1], 200)
    by_class = [metric(y == k, p[:, k]) for k in range(3)]
    assert metric(y, p) == pytest.approx(metric(y == p.argmax(axis=1), p.max(axis=1)))
    assert metric(y, p, kind="class_wise") == pytest.approx(np.mean(by_class))
    assert metric(y, p, pos_label=2) == pytest.approx(by_class[2])
    with pytest.raises(ValueError, match="ambiguous with 3 classes"):
        metric(y, p, kind="positive_class")


@pytest.mark.parametrize(("name", "expected"), [("cifar10_vgg16", 0.04), ("imdb_cleanlab", 0.04)])
def test_top_label_ece_of_real_models(real_data, name, expected):
    saved = np.load(real_data / "scores" / f"{name}.npz")
    assert ece(saved["y"], saved["probs"], kind="top_label") == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize("kernel", ["laplacian", "gaussian"])
@given(rows=weighted_rows, bandwidth=st.sampled_from([1e-4, 0.02, 0.4, 50]))
def test_mmce_equals_the_double_sum(kernel, rows, bandwidth):
    y, p, w = rows
    distances, residuals = np.abs(p[:, None] - p) / bandwidth, w * (y - p) / w.sum()
    gram = np.exp(-distances if kernel == "laplacian" else -(distances**2) / 2)
    options = {"kernel": kernel, "bandwidth": bandwidth, "sample_weight": w}
    square = mmce(y, p, squared=True, **options)
    assert square == pytest.approx(residuals @ gram @ residuals, rel=1e-9, abs=1e-12)
    assert mmce(y, p, **options) == pytest.approx(np.sqrt(square))


@pytest.mark.parametrize("kernel", ["laplacian", "gaussian"])
def test_mmce_needs_linear_memory(kernel):
    y, p, _ = overconfident(100_000)
    tracemalloc.start()
    mmce(y, p, kernel=kernel)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 15 * p.nbytes


def test_smooth_ece_is_the_fixed_point_of_reflected_smoothing():
    y, p, w = overconfident(100)
    p[:2] = 0, 1
    grid = (np.arange(2000)[:, None] + 0.5) / 2000

    def direct(width):
        density = sum(norm.pdf(grid, image, width) for image in (p, -p, 2 - p))
        return np.abs(density @ (w * (y - p))).mean() / w.sum()

    error = smooth_calibration_error(y, p, sample_weight=w)
    assert error == pytest.approx(direct(error), abs=1e-5)
    fixed = smooth_calibration_error(y, p, bandwidth=0.02, sample_weight=w)
    assert fixed == pytest.approx(direct(0.02), abs=1e-5)


@pytest.mark.parametrize("scale", [1e-6, 0.05, 1, 4])
def test_slope_and_intercept_match_direct_fits(scale):
    y, p, w = overconfident()
    z = logit(p)
    fitted = LogisticRegression(C=np.inf, tol=1e-10).fit(z[:, None], y, sample_weight=w)
    q = expit(scale * z - 2)
    assert calibration_slope(y, q, sample_weight=w) * scale == pytest.approx(
        fitted.coef_.item(), rel=1e-5
    )
    shift = brentq(lambda a: w @ (y - expit(logit(q) + a)), -20, 20)
    assert calibration_intercept(y, q, sample_weight=w) == pytest.approx(shift)


def test_saturated_probabilities_give_finite_fits():
    y, p = [0, 0, 0, 1, 0, 1, 1, 1], expit([-20] * 4 + [20] * 4)
    assert calibration_slope(y, p) == pytest.approx(np.log(3) / 20)
    with pytest.warns(UserWarning, match="0 or 1 in 8 of 8 rows, and wrong in 2|undefined"):
        assert np.isnan(calibration_slope(y, p.round()))
    with pytest.warns(UserWarning, match="holds predicted labels"):
        assert np.isnan(calibration_intercept(y, p.round()))
    assert calibration_intercept([0, 1], [0.0, 0.0]) == pytest.approx(36, rel=0.01)


@pytest.mark.parametrize(
    ("metric", "y", "p"),
    [
        (calibration_slope, [0, 0, 1, 1], [0.1, 0.2, 0.8, 0.9]),
        (calibration_slope, [1, 1, 0, 0], [0.1, 0.5, 0.5, 0.9]),
        (calibration_slope, [0, 1, 0], [0.3, 0.3, 0.3]),
        (calibration_slope, [1, 1], [0.3, 0.6]),
        (calibration_intercept, [0, 0], [0.3, 0.6]),
    ],
)
def test_a_fit_without_a_maximum_is_nan(metric, y, p):
    with pytest.warns(UndefinedMetricWarning, match="undefined"):
        assert np.isnan(metric(y, p))


@given(weighted_rows)
def test_the_brier_parts_add_up(rows):
    y, p, w = rows
    parts = brier_decomposition(y, p, sample_weight=w)
    assert parts.brier == pytest.approx(np.average((y - p) ** 2, weights=w))
    assert parts.brier == pytest.approx(parts.reliability - parts.resolution + parts.uncertainty)
    assert min(parts) >= 0


def test_reliability_is_what_isotonic_regression_removes():
    y, p, w = overconfident()
    p = p.round(2)
    best = brier_score_loss(y, IsotonicRegression().fit(p, y, w).predict(p), sample_weight=w)
    parts = brier_decomposition(y, p, sample_weight=w)
    assert parts.reliability == pytest.approx(brier_score_loss(y, p, sample_weight=w) - best)
