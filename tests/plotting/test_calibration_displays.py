import itertools
import pickle
import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import binomtest
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV

from skunderspec import RobustIsotonicCalibrator, RobustLogisticCalibrator
from skunderspec.exceptions import EnvironmentWarning
from skunderspec.metrics import (
    environment_forecast,
    environment_report,
    make_environment_scorer,
    net_benefit,
)
from skunderspec.model_selection import CalibrationRefit
from skunderspec.plotting import (
    AccuracyCalibrationDisplay,
    CalibrationMapDisplay,
    DecisionCurveDisplay,
    EnvironmentReportDisplay,
    ReliabilityDisplay,
)

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3000, 1))
P = expit(X[:, 0])
Y = RNG.random(3000) < P
ROWS = np.arange(3000)
QUICK = {"n_resamples": 20, "random_state": 0}


def legend_of(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_curves_and_bands_match_their_references():
    display = ReliabilityDisplay.from_predictions(Y, P, groups=ROWS % 2, n_bins=5)
    observed, predicted = calibration_curve(Y[::2], P[::2], n_bins=5, strategy="quantile")
    np.testing.assert_allclose(display.ax_.lines[0].get_xydata(), np.c_[predicted, observed])
    wilson = binomtest(round(observed[0] * 300), 300).proportion_ci(method="wilson")
    np.testing.assert_allclose(display.curves.iloc[0][["low", "high"]], wilson)
    np.testing.assert_allclose(display.histograms.sum(axis=1), 1)


def test_from_estimator_equals_from_predictions():
    y, groups = np.digitize(X[:, 0] + RNG.normal(size=3000), [-1, 1]), ROWS % 2
    model = LogisticRegression().fit(X, y)
    for display, table, options in (
        (ReliabilityDisplay, "curves", {}),
        (DecisionCurveDisplay, "curves", {"pos_label": 2}),
        (EnvironmentReportDisplay, "report", QUICK),
    ):
        direct = display.from_estimator(model, X, y, groups=groups, **options)
        given = display.from_predictions(y, model.predict_proba(X), groups=groups, **options)
        loaded = pickle.loads(pickle.dumps(direct))
        pd.testing.assert_frame_equal(getattr(loaded, table), getattr(given, table))


def test_names_show_as_typed(drawn_text, odd_names):
    names = np.array(odd_names)[ROWS % 3]
    scores = RNG.dirichlet([1, 1, 1], 3000)
    calibrator = RobustLogisticCalibrator("precomputed").fit(scores, names, groups=ROWS % 2)
    for display in (
        ReliabilityDisplay.from_predictions(Y, P, groups=names),
        ReliabilityDisplay.from_predictions(Y, P, groups=names, layout="grid"),
        EnvironmentReportDisplay.from_predictions(Y, P, groups=names, metrics="ece", **QUICK),
        DecisionCurveDisplay.from_predictions(Y, P, groups=names),
        DecisionCurveDisplay.from_predictions(Y, P, groups=names, ax=plt.subplots()[1]),
        CalibrationMapDisplay.from_estimator(calibrator),
        AccuracyCalibrationDisplay([1, 1, 1], [0, 0, 0], names=odd_names).plot(),
    ):
        assert set(odd_names) <= drawn_text(display)


def test_dates_show_without_a_time():
    days = pd.date_range("2020", periods=2)[ROWS % 2]
    display = ReliabilityDisplay.from_predictions(Y, P, groups=days)
    assert legend_of(display.ax_) == ["2020-01-01", "2020-01-02"]


def test_the_names_of_fifty_sites_do_not_overlap():
    groups = np.array([f"County hospital {site}" for site in ROWS % 50])
    grid = ReliabilityDisplay.from_predictions(Y, P, groups=groups)
    forest = EnvironmentReportDisplay.from_predictions(Y, P, groups=groups, **QUICK)
    for display, texts in (
        (grid, [ax.title for ax in grid.ax_]),
        (forest, forest.ax_[0].get_yticklabels()),
    ):
        display.figure_.draw_without_rendering()
        boxes = [text.get_window_extent() for text in texts]
        assert len(boxes) == 50
        assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_an_overlay_of_many_sites_names_the_worst():
    groups, ax = ROWS % 10, plt.subplots()[1]
    display = ReliabilityDisplay.from_predictions(Y | (groups == 7), P, groups=groups, ax=ax)
    assert display.ax_ is ax
    assert "7" in legend_of(ax)
    assert legend_of(ax)[4:] == ["6 more"]


def test_rare_events_fill_the_axes():
    display = ReliabilityDisplay.from_predictions(
        RNG.random(3000) < P / 20, P / 20, groups=ROWS % 2
    )
    assert display.curves["observed"].max() < display.ax_.get_ylim()[1] < 0.2


def test_the_forest_draws_the_report_in_the_order_asked():
    report = environment_report(Y, np.where(ROWS % 3, P, P**3), groups=ROWS % 3, **QUICK)
    (ax,) = EnvironmentReportDisplay(report).plot(metrics="brier", sort_by="brier").ax_
    ordered = report.sort_values("brier")
    assert [label.get_text() for label in ax.get_yticklabels()] == [*map(str, ordered.index)]
    np.testing.assert_allclose(ax.lines[0].get_xdata(), ordered["brier"])
    ends = np.array(ax.collections[0].get_segments())[..., 0]
    np.testing.assert_allclose(ends, ordered[["brier_low", "brier_high"]])


def test_an_ece_is_red_only_if_its_bar_lies_beyond_its_tick():
    columns = {"n_samples": 9, "ece": 0.1, "ece_low": [0.01, 0.06], "ece_high": 0.2}
    report = pd.DataFrame(columns | {"ece_noise_floor": 0.05})
    (ax,) = EnvironmentReportDisplay(report).plot(metrics="ece").ax_
    assert [list(line.get_ydata()) for line in ax.lines if line.get_color() == "C3"] == [[1]]


def test_the_forest_of_a_regressor_forecasts_a_new_site(drawn_text):
    X, y = P[:, None], 10 * P + RNG.normal(size=len(P))
    model = LinearRegression().fit(X, y)
    with pytest.warns(EnvironmentWarning, match="higher"):
        display = EnvironmentReportDisplay.from_estimator(
            model, X, y, groups=ROWS % 3, X_new=X + 5, **QUICK
        )
    assert [ax.get_title() for ax in display.ax_] == ["RMSE", "Bias", "Calibration slope", "R²"]
    texts = " ".join(drawn_text(display))
    assert "New environment" in texts
    assert "lie outside" in texts


def test_too_many_sites_are_refused_before_the_report_is_computed():
    with pytest.raises(ValueError, match="501 environments, and a plot holds 500"):
        EnvironmentReportDisplay.from_predictions(Y, P, groups=ROWS % 501, n_resamples=-1)


@pytest.mark.parametrize("display", [ReliabilityDisplay, DecisionCurveDisplay])
def test_copies_of_a_patient_do_not_narrow_the_bands(display):
    rows = ROWS.repeat(4)
    options = {"n_bins": 3} if display is ReliabilityDisplay else {"thresholds": [0.2, 0.6]}
    plain = display.from_predictions(Y, P, groups=ROWS * 0, **options)
    copied = display.from_predictions(Y[rows], P[rows], groups=rows * 0, clusters=rows, **options)
    ends = ["low", "high"]
    np.testing.assert_allclose(copied.curves[ends], plain.curves[ends], atol=1e-3)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("n_resamples", [0, 20])
def test_awkward_sites_are_drawn(drawn_text, n_resamples):
    groups = np.array(["one row", *["few"] * 6, *["many"] * 2993])
    with pytest.warns(EnvironmentWarning):
        forest = EnvironmentReportDisplay.from_predictions(
            Y, P, groups=groups, n_resamples=n_resamples
        )
    assert "undefined " in drawn_text(forest)
    assert "one row" in drawn_text(ReliabilityDisplay.from_predictions(Y, P, groups=groups))
    smooth = ReliabilityDisplay.from_predictions(Y, P, groups=groups, smooth=True)
    assert np.isfinite(smooth.curves).all(axis=None)
    no_events = Y & (groups == "many")
    decisions = DecisionCurveDisplay.from_predictions(
        no_events, P, groups=groups, standardized=True
    )
    assert "no events" in drawn_text(decisions)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="ax must hold 4 axes"):
        EnvironmentReportDisplay.from_predictions(Y, P, groups=ROWS % 2, ax=plt.gca(), **QUICK)
    with pytest.raises(ValueError, match="metrics must be"):
        EnvironmentReportDisplay.from_predictions(Y, P, groups=ROWS % 2, metrics=["f1"])
    with pytest.raises(ValueError, match="layout must be"):
        ReliabilityDisplay.from_predictions(Y, P, groups=ROWS % 2, layout="rows")
    with pytest.raises(TypeError, match="LogisticRegression has no calibrate"):
        CalibrationMapDisplay.from_estimator(LogisticRegression())
    with pytest.raises(ValueError, match="not fitted"):
        CalibrationMapDisplay.from_estimator(RobustIsotonicCalibrator())
    with pytest.raises(ValueError, match="same rows"):
        CalibrationMapDisplay.from_predictions(P, P[1:])


@pytest.mark.parametrize(("scores", "label"), [(P, "probability"), (X[:, 0], "score")])
def test_maps_are_the_calibrators_own_and_share_a_legend(scores, label):
    calibrator = RobustIsotonicCalibrator("precomputed").fit(scores, Y, groups=ROWS % 2)
    ax = CalibrationMapDisplay.from_estimator(calibrator, name="fitted").ax_
    CalibrationMapDisplay.from_predictions(scores, calibrator.predict_proba(scores), ax=ax)
    for line in ax.lines[1:]:
        x, y = line.get_data()
        np.testing.assert_allclose(y, calibrator.predict_proba(x)[:, 1])
    assert legend_of(ax) == ["unchanged", "fitted", "calibrated"]
    assert ax.get_xlabel().endswith(label)


@pytest.mark.usefixtures("routing")
def test_a_search_shows_its_candidates_choice_and_threshold():
    search = GridSearchCV(
        LogisticRegression(),
        {"C": [1e-4, 1.0]},
        cv=2,
        scoring={"accuracy": "accuracy", "gap": make_environment_scorer()},
        refit=CalibrationRefit(0.6, calibration="gap"),
    ).fit(X, Y, groups=ROWS % 2)
    ax = AccuracyCalibrationDisplay.from_search(search, color_by="C").ax_
    expected = np.c_[-search.cv_results_["mean_test_gap"], search.cv_results_["mean_test_accuracy"]]
    drawn = np.vstack([points.get_offsets() for points in ax.collections])
    np.testing.assert_allclose(drawn, expected[[0, 1, search.best_index_]])
    assert legend_of(ax) == ["0.0001", "1", "chosen", "threshold"]
    with pytest.raises(ValueError, match="color_by must be None or 'C'"):
        AccuracyCalibrationDisplay.from_search(search, color_by="alpha")


def test_without_matplotlib_only_drawing_fails_and_torch_never_loads():
    script = """
import sys
sys.modules["matplotlib"] = None
from skunderspec import metrics, model_selection, plotting
assert "torch" not in sys.modules
plotting.DisagreementDisplay.from_predictions([[0, 1], [1, 1]])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.strip().endswith("pip install 'skunderspec[plot]'")


def test_the_forecast_is_drawn_under_the_sites(drawn_text):
    options = {"groups": ROWS % 12, "threshold": 0.3}
    display = EnvironmentReportDisplay.from_predictions(Y, P, metrics="ppv", **options, **QUICK)
    pooled, (ax,) = environment_forecast(Y, P, **options).loc["ppv"], display.ax_
    np.testing.assert_allclose(ax.patches[-1].get_xy()[:3, 0], pooled[["low", "estimate", "high"]])
    (bar,) = ax.collections[-1].get_segments()
    np.testing.assert_allclose(bar[:, 0], pooled[["new_low", "new_high"]])
    assert bar[0, 1] > 12
    assert {"Typical environment", "Next environment", "PPV"} <= drawn_text(display)


def test_a_smooth_curve_follows_the_truth_and_its_band_holds_it():
    rng, sites = np.random.default_rng(0), np.arange(60_000) % 60
    p = rng.uniform(size=60_000)
    y = rng.random(60_000) < np.where(sites < 59, p, p**2)
    display = ReliabilityDisplay.from_predictions(y, p, groups=sites, smooth=True, layout="overlay")
    calibrated, bent = display.curves.drop(59), display.curves.loc[59]
    held = calibrated["predicted"].between(calibrated["low"], calibrated["high"])
    assert held.mean() == pytest.approx(0.95, abs=0.025)
    np.testing.assert_allclose(bent["observed"], bent["predicted"] ** 2, atol=0.06)
    assert bent["n_samples"].sum() == 1000


@pytest.mark.parametrize("standardized", [False, True])
def test_decision_curves_are_net_benefits_with_a_band_as_wide_as_a_bootstraps(standardized):
    options, weights = {"standardized": standardized}, 1 + ROWS % 3
    display = DecisionCurveDisplay.from_predictions(
        Y, P, groups=ROWS % 2, thresholds=[0.6, 0.2], sample_weight=weights, **options
    )

    def benefit(p, counts=1):
        options["sample_weight"] = weights[::2] * counts
        return net_benefit(Y[::2], p, threshold=[0.2, 0.6], **options)

    model, everyone, nobody = display.ax_[0].lines
    np.testing.assert_allclose(model.get_ydata(), benefit(P[::2]))
    np.testing.assert_allclose(everyone.get_ydata(), benefit(np.ones(1500)))
    assert nobody.get_ydata() == [0, 0]
    draws = [benefit(P[::2], counts) for counts in np.random.default_rng(0).poisson(1, (500, 1500))]
    curve = display.curves.loc[0]
    np.testing.assert_allclose(curve["high"] - curve["low"], 3.92 * np.std(draws, axis=0), rtol=0.1)


def test_decision_curves_fit_rare_events_and_have_limits():
    rare = DecisionCurveDisplay.from_predictions(RNG.random(3000) < P / 20, P / 20, groups=ROWS % 2)
    assert 0.04 < rare.curves["threshold"].max() < 0.1
    for n_sites, ax in ((101, None), (11, plt.gca())):
        with pytest.raises(ValueError, match=f"There are {n_sites} environments"):
            DecisionCurveDisplay.from_predictions(Y, P, groups=ROWS % n_sites, ax=ax)


def test_a_map_forgives_rounding():
    assert (
        CalibrationMapDisplay.from_predictions([0, 1.0000001], [0, 1]).score_type == "probability"
    )
