"""The forecast's 95% interval holds 92 to 98% of new sites, given 5, 10 or 40 that differ a lot.

Also measured: sites that differ little, small sites, real sites, and agreement with statsmodels.
Pass the names of some tables to print only those. All take about 10 CPU minutes.
"""

import argparse
import warnings
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from joblib import Memory
from scipy import stats
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from benchmarks._data import ENVIRONMENT_SETS, load_environments
from benchmarks._report import OUTPUT, show
from skunderspec.metrics import environment_report
from skunderspec.metrics._forecast import Estimates, pool_sites, site_estimates
from skunderspec.metrics._pooling import pool
from skunderspec.metrics._site import ReportSettings, read_sample

SETTINGS = ReportSettings(threshold=0.3, confidence_level=0.95, n_bins=15, strategy="uniform")
METHODS, N_NEW_SITES = ("reml", "bayes"), 400
ROWS, FEW_ROWS = (300, 1300), (20, 100)  # the range of a site's size
# The model's log odds, as equally likely values.
LOG_ODDS = stats.norm(-1, 1.3).ppf((np.arange(400) + 0.5) / 400)


def true_risks(n_sites: int, i2: float, rng: np.random.Generator, rows: tuple = ROWS) -> np.ndarray:
    """Each site's risk at each of LOG_ODDS.

    Its intercept and slope vary i2 / (1 - i2) times as much as a site of average size estimates
    them, so that every measure has about this I².
    """
    design, p = np.stack([np.ones_like(LOG_ODDS), LOG_ODDS]), expit(0.9 * LOG_ODDS)
    noise = np.linalg.inv(design * p * (1 - p) @ design.T * np.mean(rows) / len(p))
    return expit(rng.multivariate_normal([0, 0.9], noise * i2 / (1 - i2), n_sites) @ design)


def true_values(risks: np.ndarray) -> pd.DataFrame:
    """The measures of infinitely large sites: both outcomes at each score, weighted by chance."""
    weights = np.stack([1 - risks, risks], axis=2)
    sites, scores, y = np.indices(weights.shape).reshape(3, -1)
    options = {"sample_weight": weights.ravel(), "threshold": SETTINGS.threshold, "n_resamples": 0}
    return environment_report(y, expit(LOG_ODDS)[scores], groups=sites, **options).iloc[:, 2:]


def draw_rows(
    risks: np.ndarray, rng: np.random.Generator, rows: tuple = ROWS
) -> tuple[np.ndarray, ...]:
    sites = np.repeat(np.arange(len(risks)), rng.integers(*rows, len(risks)))
    scores = rng.integers(len(LOG_ODDS), size=len(sites))
    return rng.random(len(sites)) < risks[sites, scores], expit(LOG_ODDS)[scores], sites


def estimates(y: np.ndarray, p: np.ndarray, sites: np.ndarray) -> dict[str, Estimates]:
    """The first half of environment_forecast, which both methods share."""
    sample, _, codes = read_sample(y, p, sites, None, None, None, None)
    return site_estimates(sample, codes, SETTINGS)


def simulated(n_trials: int, rows: tuple, i2s: tuple, seeds: range) -> None:
    records = []
    for i2, seed in product(i2s, seeds):
        rng = np.random.default_rng(seed)
        table = true_values(true_risks(N_NEW_SITES if i2 else 1, i2, rng, rows))
        names, truth = table.columns, table.to_numpy()
        # The share that an interval holds varies less from trial to trial with more sites.
        for n_sites in np.repeat([5, 10, 40], np.array([4, 2, 1]) * n_trials // (4 * len(seeds))):
            known = estimates(*draw_rows(true_risks(n_sites, i2, rng, rows), rng, rows))
            for method in METHODS:
                forecast = pool_sites(known, True, SETTINGS, method)
                low, high = forecast[["new_low", "new_high"]].to_numpy().T
                held = dict(
                    zip(names, 100 * ((low <= truth) & (truth <= high)).mean(axis=0), strict=True)
                )
                slope = forecast.loc["slope"]
                extras = {"I² found": slope["i2"], "width": slope["new_high"] - slope["new_low"]}
                records.append({"method": method, "I²": i2, "sites": n_sites, **held, **extras})
    trials = pd.DataFrame(records).groupby(["method", "I²", "sites"])
    show("% of new sites inside the interval; the slope's I² and width", trials.mean().round(2))
    show("Standard errors", trials.sem().round(1))


def left_out_scores(name: str, seed: int) -> tuple[np.ndarray, ...]:
    """Each site's probabilities, from a model of a random half of the other sites' rows."""
    X, y, sites, preprocessor = load_environments(name)
    p, half = (
        np.zeros((len(y), len(np.unique(y)))),
        np.random.default_rng(seed).random(len(y)) < 0.5,
    )
    for site in np.unique(sites):
        train, test = np.flatnonzero(half & (sites != site)), np.flatnonzero(sites == site)
        model = make_pipeline(preprocessor, LogisticRegression(C=0.1, max_iter=300))
        p[test] = model.fit(X.take(train, axis=0), y[train]).predict_proba(X.take(test, axis=0))
    return y, p, sites


def hits(known: Estimates, method: str) -> list[bool]:
    """Whether each site's estimate lies in the others' interval, widened by its own noise."""
    (values, variances, _), found = known, []
    for site, others in enumerate(~np.eye(len(values), dtype=bool) if len(values) > 3 else []):
        estimate, _, _, low, high, *_ = pool(values[others], variances[others], method, 0.95)
        critical = stats.t.ppf(0.975, others.sum() - 2 if method == "reml" else np.inf)
        below, above = np.hypot(
            [estimate - low, high - estimate], critical * variances[site] ** 0.5
        )
        found.append(estimate - below <= values[site] <= estimate + above)
    return found


def real(seeds: range) -> None:
    scores, records = Memory(OUTPUT / "cache", verbose=0).cache(left_out_scores), []
    for name, seed in product(ENVIRONMENT_SETS, seeds):
        known = estimates(*scores(name, seed))
        for measure, method in product(known.keys() - {"ece_beyond_noise"}, METHODS):
            records += [(method, name, measure, 100 * hit) for hit in hits(known[measure], method)]
    table = pd.DataFrame(records, columns=["method", "data set", "measure", "held"])
    for method, rows in table.groupby("method"):
        shares = rows.pivot_table("held", "measure", "data set", margins=True)
        show(f"% of real sites inside the interval of the others, by {method}", shares.round(1))


def against_statsmodels(seeds: range) -> None:
    """It has no REML, which equals DerSimonian and Laird's estimate if the variances are equal."""
    from statsmodels.stats.meta_analysis import combine_effects

    gaps = []
    for seed, n_sites in product(seeds, (5, 10, 40)):
        values = np.random.default_rng(seed).normal(size=n_sites)
        variances = np.full(n_sites, 0.01)
        ours = pool(values, variances, "reml", 0.95)
        theirs = combine_effects(values, variances, method_re="dl")
        expected = [theirs.mean_effect_re, *theirs.conf_int(use_t=True)[3], theirs.tau2, theirs.i2]
        gaps.append(np.abs(np.subtract([*ours[:3], ours.tau**2, ours.i2], expected)))
    table = pd.DataFrame(gaps, columns=["estimate", "low", "high", "tau²", "I²"])
    show("The largest difference from statsmodels", table.max().to_frame().T)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["statsmodels", "real", "simulated", "small"])
    parser.add_argument("--trials", type=int, default=400, help="with five sites")
    parser.add_argument("--seed", type=int, default=100, help="the first of five")
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    seeds = range(options.seed, options.seed + 5)
    tables = {"statsmodels": against_statsmodels, "real": real}
    tables["simulated"] = partial(simulated, options.trials, ROWS, (0.9, 0.5, 0.2, 0))
    tables["small"] = partial(simulated, options.trials, FEW_ROWS, (0.5,))
    for name in options.tables:
        tables[name](seeds)


if __name__ == "__main__":
    main()
