"""The forecast's 95% interval holds at least 92% of new sites, however few, small or alike.

Also measured: its width, the typical O/E of a calibrated model, agreement with a fit by brute
force, and speed. Pass the names of some tables to print only those.
"""

import argparse
import time
import warnings
from itertools import product

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit, logit

from benchmarks._direct_pooling import direct_posterior, usual_interval
from benchmarks._report import show
from benchmarks._simulated_sites import Design
from skunderspec.metrics import environment_forecast, environment_report
from skunderspec.metrics._combining import KnownSite, combine_sites, describe_known
from skunderspec.metrics._likelihoods import Counts
from skunderspec.metrics._pooling import pool
from skunderspec.metrics._scales import likelihood
from skunderspec.metrics._site import ReportSettings, each_site, read_sample

PREVALENCES = {2: 0.02, 20: 0.1, 200: 0.25}  # by the events that a site expects
I2S, N_POPULATION = (0.2, 0.5, 0.9), 600
TRIALS = {5: 100, 10: 80, 40: 30}  # the share that is held varies less with more sites


def describe(*rows: np.ndarray, threshold: float | None, with_implied: bool = False) -> list:
    """The first half of environment_forecast, which need not be repeated for each set of sites."""
    sample, _, codes = read_sample(*rows)
    sites = each_site(sample, codes, ReportSettings(threshold, 0.95, 15, "uniform"))
    return [describe_known(site, with_implied) for site in sites]


def population(design: Design, seed: int) -> tuple[pd.DataFrame, list[KnownSite]]:
    """The true values of many sites, and what a sample of each shows."""
    rng = np.random.default_rng([seed, design.events, round(10 * design.i2)])
    sites = design.sites(N_POPULATION, rng)
    known = describe(*design.draw_rows(*sites, rng), threshold=design.threshold)
    return design.true_values(*sites), known


def usual_forecast(sites: list[KnownSite]) -> pd.DataFrame:
    ends = {}
    for name, scale in sites[0].scales.items():
        normal = likelihood([site.estimates[name] for site in sites], scale).approximation()
        ends[name] = scale.undo(usual_interval(*normal[:2]))
    ends["ece"][0] = min(ends["ece"][0], ends["ece_beyond_noise"][0])
    return pd.DataFrame(ends, ["new_low", "new_high"]).T


def coverage(seed: int) -> None:
    records, rng = [], np.random.default_rng(seed)
    for (events, prevalence), i2 in product(PREVALENCES.items(), I2S):
        truth, sites = population(design := Design(events, i2, prevalence), seed)
        for n_sites in np.repeat(*zip(*TRIALS.items(), strict=True)):
            is_known = rng.permutation(len(sites)) < n_sites
            known = [sites[site] for site in np.flatnonzero(is_known)]
            new = truth.to_numpy()[~is_known]
            forecasts = combine_sites(known, 0.95, design.threshold), usual_forecast(known)
            for method, table in zip(("ours", "usual"), forecasts, strict=True):
                low, high = table.loc[truth.columns, ["new_low", "new_high"]].to_numpy().T
                held = np.where(
                    np.isnan(low), np.nan, 100 * np.mean((low <= new) & (new <= high), axis=0)
                )
                cell = method, events, i2, n_sites
                records += [(*cell, *each) for each in zip(truth, held, high - low, strict=True)]
    keys = ["method", "events", "I²", "sites", "measure"]
    trials = pd.DataFrame(records, columns=[*keys, "held", "width"]).groupby(keys)
    held, widths = trials["held"].mean().unstack(), trials["width"].median().unstack()
    show("% of new sites inside the interval", held.loc["ours"].round(1))
    show("Its median width", widths.loc["ours"].round(3))
    show("That width over the usual method's", (widths.loc["ours"] / widths.loc["usual"]).round(2))
    extremes = {
        "lowest": held.loc["ours"].min(axis=1),
        "highest": held.loc["ours"].max(axis=1),
        "largest standard error": trials["held"].sem().unstack().loc["ours"].max(axis=1),
        "usual method's lowest": held.loc["usual"].min(axis=1),
    }
    show("% held, over the measures", pd.DataFrame(extremes).round(1))


def typical_ratio(seed: int) -> None:
    """The median site is calibrated. Sobol' points stand in for many more trials."""
    records = []
    for events, i2, n_sites in product(PREVALENCES, (0, *I2S), TRIALS):
        n_trials = {2: 2**11, 20: 2**8, 200: 2**7}[events] // {5: 2, 10: 4, 40: 16}[n_sites]
        luck = stats.qmc.Sobol(2 * n_sites, rng=seed).random(n_trials).reshape(-1, 2, n_sites)
        expected, tau = events * np.linspace(0.5, 1.5, n_sites), np.sqrt(i2 / (1 - i2) / events)
        observed = stats.poisson.ppf(
            luck[:, 1], expected * np.exp(tau * stats.norm.ppf(luck[:, 0]))
        )
        constants = expected, np.zeros(n_sites), np.ones(n_sites), False
        logs = [pool(Counts(each, *constants), 0.95).estimate for each in observed if each.any()]
        records.append((events, i2, n_sites, *np.exp([np.median(logs), np.mean(logs)])))
    table = pd.DataFrame(records, columns=["events", "I²", "sites", "median", "geometric mean"])
    show("The typical O/E, over the trials", table.set_index([*table][:3]).unstack().round(3))


def against_brute_force(seed: int) -> None:
    records, rng = [], np.random.default_rng(seed)
    for events, n_sites, tau in product(PREVALENCES, TRIALS, (0.3, 1)):
        sizes = np.full(n_sites, 5 * events)
        hits = rng.binomial(sizes, expit(rng.normal(logit(0.2), tau, n_sites)))
        ours = pool(Counts(hits, sizes, np.zeros(n_sites), np.ones(n_sites), True), 0.95)[1:5]
        theirs = direct_posterior(hits, sizes, is_binomial=True)
        gaps = np.abs(ours - theirs).reshape(2, 2).max(axis=1) / np.diff(theirs)[::2]
        records.append((events, *(100 * gaps)))
    table = pd.DataFrame(records, columns=["events", "typical site", "next site"])
    show("The largest error of an end, in % of the width", table.groupby("events").max().round(1))


def speed(seed: int) -> None:
    rng = np.random.default_rng(seed)
    p, sites = expit(rng.normal(-1, 1.3, 10**6)), rng.integers(50, size=10**6)
    y, seconds = rng.random(len(p)) < p, {}
    jobs = {
        "estimates alone": lambda **options: environment_report(y, p, n_resamples=0, **options),
        "forecast": lambda **options: environment_forecast(y, p, **options),
        "with scores": lambda **options: environment_forecast(
            y, p, y_prob_new=p[:20_000], **options
        ),
    }
    for _, (name, job) in product(range(2), jobs.items()):
        start = time.process_time()
        job(groups=sites, threshold=0.3)
        seconds[name] = min(time.process_time() - start, seconds.get(name, np.inf))
    show("CPU seconds for 50 sites and a million rows", pd.DataFrame([seconds]))


def main() -> None:
    tables = {each.__name__: each for each in (against_brute_force, speed, typical_ratio, coverage)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(tables))
    parser.add_argument("--seed", type=int, default=200)
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    for name in options.tables:
        tables[name](options.seed)


if __name__ == "__main__":
    main()
