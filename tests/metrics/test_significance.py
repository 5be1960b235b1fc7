"""Quick checks of level and power. benchmarks/significance_tests.py measures them closely."""

import pickle

import numpy as np
import pytest
import skops.io
from scipy import stats
from scipy.special import expit

from benchmarks.significance_tests import FAULTS, one_site, patients, several_sites
from skunderspec.exceptions import EnvironmentWarning
from skunderspec.metrics import brier_decomposition, calibration_test, invariance_test


@pytest.mark.parametrize(
    ("trial", "options"),
    [
        (one_site, {"scores": "rare events"}),
        (one_site, {"weighted": True}),
        (several_sites, {}),
        (several_sites, {"decimals": 1, "weighted": True}),
        (patients, {"n_sites": 1, "declared": True}),
        (patients, {"n_sites": 2, "declared": True}),
    ],
)
def test_pvalues_are_uniform_under_the_null(trial, options):
    rng = np.random.default_rng(0)
    pvalues = np.array([trial(50, rng, **options) for _ in range(400)])
    assert np.mean(pvalues <= 0.05) == pytest.approx(0.05, abs=0.033)  # three standard errors
    assert pvalues.mean() == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("trial", [one_site, several_sites])
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_faults_are_found(trial, fault):
    assert trial(20_000, np.random.default_rng(0), fault=fault) == 1 / 40  # beyond all draws


def test_a_constant_score_gives_the_binomial_test():
    mid_p = 2 * stats.binom.sf(31, 50, 0.5) + stats.binom.pmf(31, 50, 0.5)
    result = calibration_test(np.arange(50) < 31, [0.5] * 50, n_resamples=20_000, random_state=0)
    assert result.pvalue == pytest.approx(mid_p, abs=0.01)
    assert result.statistic == pytest.approx(6**2 / 12.5, rel=0.05)


def test_a_constant_score_gives_fishers_test():
    y, groups = np.r_[np.arange(20) < 13, np.arange(20) < 7], np.arange(40) // 20
    null = stats.hypergeom(40, 20, 20)
    result = invariance_test(y, [0.5] * 40, groups=groups, n_resamples=20_000, random_state=0)
    assert result.pvalue == pytest.approx(2 * null.sf(13) + null.pmf(13), abs=0.01)


def test_certain_predictions():
    y = np.arange(40) % 2
    assert calibration_test(y, y).pvalue == 1
    assert calibration_test(y, np.r_[1, y[1:]], n_resamples=99).pvalue == 0.01


def test_sites_with_no_scores_in_common_cannot_be_compared():
    groups = np.arange(200) // 100
    with pytest.warns(EnvironmentWarning, match="cannot be tested"):
        result = invariance_test(np.arange(200) % 3 == groups, 0.3 + 0.4 * groups, groups=groups)
    assert result.pvalue == 1


def test_invariance_sees_only_the_order_of_the_scores_and_names_the_odd_site():
    rng = np.random.default_rng(0)
    z, groups = rng.normal(size=3000), rng.choice(list("abcdefgh"), 3000)
    y = rng.random(3000) < expit(z + (groups == "c"))
    first, second = (
        invariance_test(y, p, groups=groups, random_state=0) for p in (expit(z), expit(z / 3 - 2))
    )
    np.testing.assert_equal(first, second)
    assert first.environments[first.environment_pvalues < 0.005].tolist() == ["c"]


def test_results_can_be_saved():
    y, p, groups = np.arange(60) % 3 == 0, np.linspace(0, 1, 60), ["a", "b"] * 30
    for result in (
        brier_decomposition(y, p),
        calibration_test(y, p),
        invariance_test(y, p, groups=groups),
    ):
        for loaded in (
            pickle.loads(pickle.dumps(result)),
            skops.io.loads(skops.io.dumps(result), trusted=[type(result)]),
        ):
            assert type(loaded) is type(result)
            np.testing.assert_equal(loaded, result)


def test_weights_that_undo_sampling_by_outcome_keep_the_level():
    rng, pvalues = np.random.default_rng(0), []
    for seed in range(100):
        p, sites = rng.beta(2, 8, 800), np.arange(800) % 2
        y = rng.random(800) < p
        chances = np.where(y, 1, np.array([0.15, 0.4])[sites])
        kept = rng.random(800) < chances
        options = {"sample_weight": 1 / chances[kept], "n_resamples": 39, "random_state": seed}
        first = {**options, "sample_weight": options["sample_weight"] * (sites[kept] == 0)}
        pvalues.append(
            [
                calibration_test(y[kept], p[kept], **first).pvalue,
                invariance_test(y[kept], p[kept], groups=sites[kept], **options).pvalue,
            ]
        )
    assert (np.mean(np.less_equal(pvalues, 0.05), axis=0) < 0.11).all()
    assert np.mean(pvalues, axis=0) == pytest.approx(0.5, abs=0.09)
    assert calibration_test(y[kept], p[kept] / 2, **first).pvalue == 1 / 40
