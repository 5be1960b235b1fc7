"""The forecast for a site whose scores are known."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from benchmarks._simulated_sites import Design
from skunderspec.exceptions import EnvironmentWarning
from skunderspec.metrics import environment_forecast, environment_summary
from skunderspec.metrics._implied import implied_measures, susceptibilities

RNG, DESIGN = np.random.default_rng(0), Design(events=300, i2=0.2, case_mix=0.8)
Y, P, SITES = DESIGN.draw_rows(*DESIGN.sites(8, RNG), RNG)
NEW = expit(RNG.normal(-2.2, 1.3, 3000))
forecast = partial(environment_forecast, groups=SITES, threshold=0.25)


def widths(table):
    return table["new_high"] - table["new_low"]


@pytest.fixture(scope="module")
def table():
    return forecast(Y, P, y_prob_new=NEW)


def test_scores_narrow_what_the_case_mix_decides_and_nothing_else(table):
    blind, truth = forecast(Y, P), pd.Series(implied_measures(NEW, threshold=0.25))[table.index]
    pd.testing.assert_series_equal(table["implied"], truth, check_names=False)
    assert truth.between(table["new_low"], table["new_high"]).all()
    assert (widths(table) / widths(blind))[["brier", "accuracy", "sensitivity"]].max() < 0.4
    calibration = ["observed_expected", "slope", "intercept"]
    pd.testing.assert_frame_equal(table.loc[calibration, blind.columns], blind.loc[calibration])
    assert not table["outside"].any()


def test_few_new_rows_leave_a_wider_interval_and_copies_do_not_narrow_it(table):
    few, rows = forecast(Y, P, y_prob_new=NEW[:30]), np.arange(300) % 30
    assert widths(few)["brier"] > 1.5 * widths(table)["brier"]
    copies = forecast(Y, P, y_prob_new=NEW[rows], clusters_new=rows)
    np.testing.assert_allclose(widths(copies), widths(few), rtol=1e-6)


def test_susceptibility_is_the_derivative_of_the_measure():
    def brier(risks):
        return np.mean(risks * (1 - NEW) ** 2 + (1 - risks) * NEW**2)

    x = np.log(NEW / (1 - NEW))
    tilt = 0.3 * (x - np.average(x, weights=NEW * (1 - NEW)))
    moves = [(brier(expit(x + 1e-6 * change)) - brier(NEW)) / 1e-6 for change in (1, tilt)]
    found = susceptibilities(NEW, np.ones(len(NEW)), None)["brier"]
    assert found == pytest.approx(np.hypot(*moves), rel=1e-4)


@pytest.mark.parametrize(
    ("scores", "words"),
    [(1 - NEW, "higher than"), (NEW / 100, "lower"), (np.full(500, 0.2), "less spread than")],
)
def test_scores_outside_the_known_ones_are_pointed_out(scores, words):
    with pytest.warns(EnvironmentWarning, match=f"outside what the known ones show.*{words}"):
        summary = environment_summary(Y, P, groups=SITES, y_prob_new=scores, n_resamples=0)
    assert summary.forecast["outside"].all()
    assert all("lie outside" in text for text in (repr(summary), summary._repr_html_()))
    assert summary.to_frame().index[-1] == "New environment"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_scores_at_an_edge():
    nobody_treated = forecast(Y, P, y_prob_new=NEW / 5)
    assert nobody_treated.loc["sensitivity", "new_low"] == 0
    assert nobody_treated.loc["sensitivity", "new_high"] < 0.01
    assert nobody_treated.loc["specificity", "new_high"] == 1
    labels = forecast(Y, P.round(), y_prob_new=NEW.round())
    assert labels.loc["accuracy", "estimate"] == pytest.approx(np.mean(P.round() == Y), abs=0.03)


def test_the_new_scores_are_read_for_the_same_class(table):
    y = np.where(Y, "ill", "well")
    named = pd.DataFrame({"well": 1 - NEW, "ill": NEW})
    for known, new in [(P, NEW), (P, named), (np.c_[P, 1 - P], np.c_[NEW, 1 - NEW])]:
        pd.testing.assert_frame_equal(forecast(y, known, y_prob_new=new, pos_label="ill"), table)


def test_several_classes():
    rng = np.random.default_rng(0)
    p, new = rng.dirichlet(np.ones(3), len(Y)), rng.dirichlet(np.full(3, 0.4), 2000)
    y = (rng.random((len(p), 1)) > p.cumsum(axis=1)).sum(axis=1)
    with pytest.warns(EnvironmentWarning, match="outside"):
        table = forecast(y, p, y_prob_new=new, threshold=0.6)
    low, high = table.loc["accuracy", ["new_low", "new_high"]]
    assert high - 0.1 < low < new.max(axis=1).mean() < high


@pytest.mark.parametrize(
    ("known", "options", "message"),
    [
        (P, {"y_prob_new": 100 * NEW}, "y_prob_new must lie between 0 and 1"),
        (P, {"y_prob_new": np.r_[np.nan, NEW]}, "y_prob_new is NaN"),
        (P, {"y_prob_new": np.full((20, 3), 1 / 3)}, "y_prob is for 2 classes"),
        (P, {"y_prob_new": NEW[:3]}, "3 independent rows"),
        (P, {"y_prob_new": pd.Series(NEW, name="no")}, "named for the class 'no'"),
        (P, {"clusters_new": SITES}, "Pass both"),
        (pd.DataFrame({"yes": P, "no": 1 - P}), {"y_prob_new": np.c_[NEW, 1 - NEW]}, "Name them"),
    ],
)
def test_mistakes_are_named(known, options, message):
    with pytest.raises(ValueError, match=message):
        forecast(np.where(Y, "yes", "no"), known, **options)


def test_decisions_are_no_scores():
    with pytest.raises(ValueError, match="not of predict"):
        forecast(Y, P, y_prob_new=NEW > 0.3)
