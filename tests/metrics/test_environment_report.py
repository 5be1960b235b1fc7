import datetime
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn import metrics as sk

from skunderspec import metrics
from skunderspec.exceptions import EnvironmentWarning, MissingGroupsWarning

report = partial(metrics.environment_report, n_resamples=50, random_state=0)
RNG = np.random.default_rng(0)
SITES = np.arange(600) % 3
P = RNG.uniform(0.02, 0.98, 600).round(2)
Y = RNG.random(600) < np.where(SITES == 2, P**3, P)
WEIGHTS = RNG.integers(4, size=600)


def references(y, p, w):
    weighted = {"sample_weight": w}
    return {
        "observed_expected": w @ y / (w @ p),
        "slope": metrics.calibration_slope(y, p, **weighted),
        "intercept": metrics.calibration_intercept(y, p, **weighted),
        "brier": sk.brier_score_loss(y, p, **weighted),
        "log_loss": sk.log_loss(y, p, **weighted),
        "auc": sk.roc_auc_score(y, p, **weighted),
        "accuracy": sk.accuracy_score(y, p > 0.5, **weighted),
        "ece": metrics.expected_calibration_error(y, p, **weighted),
    }


def test_estimates_match_the_metrics():
    table = report(Y, P, groups=SITES, sample_weight=WEIGHTS, n_resamples=0)
    for site, row in table.iterrows():
        y, p, w = (column[(site == SITES) & (WEIGHTS > 0)] for column in (Y, P, WEIGHTS))
        counts = {"n_samples": len(y), "n_events": y.sum()}
        assert row.to_dict() == pytest.approx(counts | references(y, p, w))


def test_several_classes():
    p = RNG.dirichlet([1, 1, 1], 600)
    y = (RNG.random((600, 1)) > p.cumsum(axis=1)).sum(axis=1)
    y[(SITES == 1) & (y == 0)] = 1
    table, first = report(np.array(["a", "b", "c"])[y], p, groups=SITES), SITES == 0
    expected = {
        "n_events": np.sum(p[first].argmax(axis=1) == y[first]),
        "brier": sk.brier_score_loss(y[first], p[first]),
        "log_loss": sk.log_loss(y[first], p[first]),
        "auc": sk.roc_auc_score(y[first], p[first], multi_class="ovr"),
        "ece": metrics.expected_calibration_error(y[first], p[first]),
    }
    assert table.loc[0, list(expected)].to_dict() == pytest.approx(expected)
    assert np.isfinite(table).all(axis=None)


def test_intervals_match_a_plain_bootstrap():
    row = report(Y, P, groups=np.zeros(600), n_resamples=2000, confidence_level=0.8).iloc[0]
    rng = np.random.default_rng(1)
    counts = rng.multinomial(600, np.full(600, 1 / 600), size=150)
    draws = pd.DataFrame([references(Y, P, w) for w in counts])
    for name, (low, high) in draws.quantile([0.1, 0.9]).items():
        assert row[f"{name}_high"] == pytest.approx(high, abs=0.18 * (high - low))
        assert name == "ece" or row[f"{name}_low"] == pytest.approx(low, abs=0.18 * (high - low))


def test_the_faulty_site_stands_out():
    table = report(Y, P, groups=SITES, n_resamples=300)
    assert table["calibration_pvalue"].lt(0.01).tolist() == [False, False, True]
    assert table["ece_low"].gt(0).tolist() == [False, False, True]
    assert table["invariance_pvalue"][2] < 0.01


@pytest.mark.parametrize(("n", "floor"), [(50, 0.137), (200, 0.070), (1000, 0.031)])
def test_the_noise_floor(n, floor):
    p = np.linspace(0, 1, n)
    table = report(np.arange(n) % 2, p, groups=np.zeros(n), n_bins=10, n_resamples=300)
    assert table["ece_noise_floor"].item() == pytest.approx(floor, rel=0.08)


def test_copies_of_a_patient_add_no_certainty():
    copies = np.repeat(np.arange(600), 4)
    run = partial(report, n_resamples=400)
    tables = (
        run(Y, P, groups=SITES),
        run(Y[copies], P[copies], groups=SITES[copies], clusters=copies),
        run(Y[copies], P[copies], groups=SITES[copies]),
    )
    for noise in (lambda t: t["brier_high"] - t["brier_low"], lambda t: t["ece_noise_floor"]):
        once, declared, hidden = map(noise, tables)
        np.testing.assert_allclose(declared, once, rtol=0.2)
        np.testing.assert_allclose(hidden, once / 2, rtol=0.2)


@pytest.mark.parametrize(
    "names",
    [
        np.array(["<a>", "_b", "c$"]),
        pd.Categorical(["x", "y", "z"], categories=["z", "unused", "y", "x"]),
        pd.date_range("2020", periods=3),
        np.array([datetime.date(2020, 1, day) for day in (1, 2, 3)]),
    ],
)
def test_site_names_and_row_order_do_not_matter(names):
    order = RNG.permutation(600)
    groups = pd.Series(names[SITES[order]], index=order)
    table, expected = report(Y[order], P[order], groups=groups), report(Y, P, groups=SITES)
    np.testing.assert_allclose(table, expected)


def test_without_a_seed_the_global_one_counts():
    def draw(seed):
        np.random.seed(seed)  # noqa: NPY002
        return [
            *report(Y, P, groups=SITES, random_state=None)["slope_low"],
            metrics.calibration_test(Y, P).statistic,
            metrics.invariance_test(Y, P, groups=SITES).statistic,
        ]

    assert draw(0) == draw(0)
    assert np.not_equal(draw(0), draw(1)).all()


def test_seeds_repeat_and_leave_the_global_generator_alone():
    before = np.random.get_state()  # noqa: NPY002
    assert report(Y, P, groups=SITES).equals(report(Y, P, groups=SITES))
    np.testing.assert_equal(np.random.get_state(), before)  # noqa: NPY002


def test_rows_of_weight_zero_are_removed():
    weights, kept = WEIGHTS * (SITES != 0), (WEIGHTS > 0) & (SITES != 0)
    with pytest.warns(EnvironmentWarning, match="environment 0 has weight 0"):
        table = report(Y, P, groups=SITES, sample_weight=weights)
    expected = report(Y[kept], P[kept], groups=SITES[kept], sample_weight=weights[kept])
    pd.testing.assert_frame_equal(table, expected)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_awkward_sites_give_what_can_be_known():
    groups = np.array(["one class", "separated", "constant", "saturated", "one row"])[
        np.r_[4, np.arange(599) % 4]
    ]
    y = np.select([groups == "one class", groups == "separated"], [True, P > 0.5], Y)
    p = np.select([groups == "constant", groups == "saturated"], [0.4, expit(60 * P - 30)], P)
    with pytest.warns(EnvironmentWarning) as caught:
        table = report(y, p, groups=groups)
    assert "'one class', 'one row' has fewer" in str(caught.pop(EnvironmentWarning).message)
    assert table["slope"].dropna().index.tolist() == ["saturated"]
    assert table["auc"].isna().sum() == table["intercept"].isna().sum() == 2
    assert np.isfinite(table[["brier", "log_loss", "ece", "calibration_pvalue"]]).all(axis=None)
    assert table.loc["one row"].filter(like="_low").isna().all()


def test_doubtful_groups():
    with pytest.raises(ValueError, match="row id"):
        report(Y, P, groups=np.arange(600))
    with pytest.raises(ValueError, match=r"missing.* 200 rows"):
        report(Y, P, groups=np.array(["a", "b", None])[SITES])
    with pytest.raises(ValueError, match="n_resamples must be an integer from 0 to 200,000"):
        report(Y, P, groups=np.arange(600) % 100, n_resamples=1_000_000)
    with pytest.raises(ValueError, match="clusters has shape"):
        report(Y, P, groups=SITES, clusters=[1, 2])
    with pytest.warns(EnvironmentWarning, match="'Site A', 'site a '"):
        report(Y, P, groups=np.array(["Site A", "site a ", "B"])[SITES])
    with pytest.warns(MissingGroupsWarning):
        assert report(Y, P, groups=None)["invariance_pvalue"].isna().all()


def test_predicted_labels_in_place_of_probabilities_draw_a_warning():
    y, predicted = np.random.default_rng(0).integers(2, size=(2, 200))
    with pytest.warns(UserWarning, match="predict_proba, not of predict"):
        report(y, predicted, groups=np.arange(200) % 2, n_resamples=0)
