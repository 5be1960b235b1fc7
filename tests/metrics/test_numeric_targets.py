from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn import metrics
from sklearn.linear_model import LinearRegression

from skunderspec.exceptions import EnvironmentWarning
from skunderspec.metrics import (
    environment_forecast,
    environment_report,
    environment_score,
    environment_summary,
    make_environment_scorer,
)
from skunderspec.metrics._numeric import is_numeric_target

RNG, SITES = np.random.default_rng(0), np.arange(1200) % 6
PREDICTED = RNG.normal(20, 4, 1200)
Y = PREDICTED + RNG.normal(0, 2, 1200) + np.array([-2, -1, 0, 0, 1, 3])[SITES]
MEASURES = ["rmse", "mae", "bias", "slope", "r2"]
estimates = partial(environment_report, groups=SITES, n_resamples=0)


def references(y, predicted, weights=None):
    options = {"sample_weight": weights}
    return [
        metrics.root_mean_squared_error(y, predicted, **options),
        metrics.mean_absolute_error(y, predicted, **options),
        np.average(predicted - y, weights=weights),
        LinearRegression().fit(predicted[:, None], y, **options).coef_[0],
        metrics.r2_score(y, predicted, **options),
    ]


@pytest.mark.parametrize("offset", [0, 1e9])
def test_the_report_agrees_with_scikit_learn(offset):
    weights, at = np.arange(1200) % 5, SITES == 5
    report = estimates(Y + offset, pd.DataFrame(PREDICTED + offset), sample_weight=weights)
    assert list(report) == ["n_samples", *MEASURES]
    expected = references(Y[at], PREDICTED[at], weights[at])
    np.testing.assert_allclose(report.loc[5, MEASURES], expected, rtol=1e-6)


def test_the_intervals_are_those_of_least_squares_and_count_patients():
    rows = np.flatnonzero(SITES == 0).repeat(3)
    y, x = Y[rows], PREDICTED[rows]
    row = environment_report(y, x, groups=SITES[rows], clusters=rows, random_state=0).iloc[0]
    y, x = y[::3], x[::3]
    fits = {"bias": sm.OLS(x - y, np.ones(200)), "slope": sm.OLS(y, sm.add_constant(x))}
    for name, model in fits.items():
        ends = model.fit(cov_type="HC1").conf_int()[-1]
        np.testing.assert_allclose(
            row[[f"{name}_low", f"{name}_high"]], ends, atol=0.08 * np.ptp(ends)
        )


@pytest.mark.parametrize(
    ("y", "predicted", "expected"),
    [
        ([0.5, 0.2, 0.9], [0.4, 0.3, 0.7], True),
        ([0, 3, 7], [0.4, 2.5, 6.0], True),
        (pd.Series([0, 3, 7], dtype="Int64"), [0.4, 2.5, 6.0], True),
        (np.arange(200), np.arange(200), True),
        ([0, 1, 1], [-2.5, 0.3, 4.0], False),  # logits
        ([0, 1, 2], [0.1, 0.5, 0.9], False),  # one column for three classes
        ([0, 1, 2], [0, 2, 2], False),  # predicted labels
        ([0.1, 0.5, 0.9], [0, 1, 1], False),  # swapped arguments
        (pd.Series([0, 3, 7], dtype="category"), [0.4, 2.5, 6.0], False),
        (["a", "b", "c"], [0.4, 2.5, 6.0], False),
    ],
)
def test_a_target_is_numeric_only_if_it_cannot_be_classes(y, predicted, expected):
    assert is_numeric_target(y, predicted) == expected


def test_counts_that_may_be_classes_need_the_task():
    rates = RNG.uniform(size=1200)
    counts = RNG.poisson(rates)
    with pytest.raises(ValueError, match="task='regression'"):
        estimates(counts, rates)
    bias = estimates(counts, rates, task="regression")["bias"].mean()
    assert bias == pytest.approx(np.mean(rates - counts))


def test_the_forecast_follows_the_units_of_the_target():
    table, scaled = (environment_forecast(k * Y, k * PREDICTED, groups=SITES) for k in (1, 1e-9))
    units = np.c_[[1e-9, 1e-9, 1e-9, 1, 1]]
    np.testing.assert_allclose(scaled.iloc[:, :5], units * table.iloc[:, :5], rtol=1e-3)
    biases = estimates(Y, PREDICTED)["bias"]
    expected = biases.mean() + np.array([-2.571, 2.571]) * biases.std() * np.sqrt(7 / 6)
    np.testing.assert_allclose(table.loc["bias", ["new_low", "new_high"]], expected, rtol=0.02)


def test_the_spread_of_new_predictions_tells_r2():
    rng = np.random.default_rng(1)
    y, new = PREDICTED + rng.normal(0, 2, 1200), rng.normal(20, 1, 2000)
    with pytest.warns(EnvironmentWarning, match="less spread"):
        table = environment_forecast(y, PREDICTED, groups=SITES, y_prob_new=new)
    assert table.loc["r2", "new_low"] < 1 / (1 + 2**2) < table.loc["r2", "new_high"] < 0.5


@pytest.mark.filterwarnings("ignore::UserWarning", "error::RuntimeWarning")
def test_constant_or_perfect_predictions():
    constant = environment_summary(Y, np.full(1200, 20.1), groups=SITES, n_resamples=10)
    assert constant.report["slope"].isna().all()
    assert constant.forecast["estimate"].isna().tolist() == [False, False, False, True, False]
    perfect = environment_forecast(Y, Y, groups=SITES, y_prob_new=Y)
    for column in ("estimate", "new_low", "new_high"):
        assert perfect[column].tolist() == pytest.approx([0, 0, 0, 1, 1], abs=1e-6)


def test_the_summary_shows_large_values_in_full():
    summary = environment_summary(1e5 * Y, 1e5 * PREDICTED, groups=SITES, n_resamples=20)
    table = summary.to_frame()
    assert list(table) == ["Rows", "RMSE", "MAE", "Bias", "Calibration slope", "R²"]
    assert table.loc["0", "RMSE"].startswith(f"{summary.report.loc[0, 'rmse']:.0f} [")


@pytest.mark.usefixtures("routing")
@pytest.mark.parametrize("name", MEASURES)
def test_scorers_rank_by_the_worst_site(name):
    model = LinearRegression().fit(PREDICTED[:, None], PREDICTED)
    values = estimates(Y, PREDICTED)[name]
    losses = {"bias": values.abs(), "slope": (values - 1).abs(), "r2": -values}.get(name, values)
    score = make_environment_scorer(name)(model, PREDICTED[:, None], Y, groups=SITES)
    assert score == pytest.approx(-losses.max())
    worst = environment_score(Y, PREDICTED, groups=SITES, metric=name)
    assert worst == pytest.approx(values[losses.idxmax()])


@pytest.mark.parametrize(
    ("y", "predicted", "options", "message"),
    [
        (Y, PREDICTED, {"threshold": 0.5}, "the target is numeric"),
        (np.r_[np.nan, Y[1:]], PREDICTED, {}, "y_true is NaN or infinite in 1 rows"),
        (Y, PREDICTED[1:], {}, "inconsistent"),
        (Y, np.c_[Y, Y], {"task": "regression"}, "one target at a time"),
        (Y, PREDICTED, {"task": "regression", "pos_label": 1}, "no labels or pos_label"),
        (Y, PREDICTED, {"measures": "auc"}, "because it is of a numeric target"),
    ],
)
def test_mistakes_are_named(y, predicted, options, message):
    with pytest.raises(ValueError, match=message):
        environment_summary(y, predicted, groups=SITES, n_resamples=0, **options)
