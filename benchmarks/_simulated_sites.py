"""Sites whose true measures are known, for the forecast's coverage."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit, logit

from skunderspec.metrics import environment_report

# A site's log odds are these equally likely values, moved by its case mix.
SPREAD = 1.3 * stats.norm.ppf((np.arange(200) + 0.5) / 200)


class Design(NamedTuple):
    """At the typical site the model is calibrated, and about ``events`` events are expected."""

    events: float
    i2: float
    prevalence: float = 0.25
    case_mix: float = 0.0  # the standard deviation of the sites' mean log odds

    @property
    def threshold(self) -> float:
        return self.prevalence

    def sites(self, n_sites: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The scores and the true risks, both of shape (n_sites, len(SPREAD)).

        Intercepts and slopes vary i2 / (1 - i2) times as much as a site of average size estimates
        them, so that most measures have about this I².
        """
        centres = logit(self.prevalence) - np.linspace(0, 2, 400)
        gaps = expit(centres[:, None] + SPREAD).mean(axis=1) - self.prevalence
        log_odds = centres[np.abs(gaps).argmin()] + SPREAD
        design, p = np.stack([np.ones_like(log_odds), log_odds]), expit(log_odds)
        noise = np.linalg.inv(design * p * (1 - p) @ design.T * self.events / p.sum())
        fits = rng.multivariate_normal([0, 1], noise * self.i2 / (1 - self.i2), n_sites)
        log_odds = log_odds + rng.normal(0, self.case_mix, (n_sites, 1))
        return expit(log_odds), expit(fits[:, :1] + fits[:, 1:] * log_odds)

    def draw_rows(
        self, scores: np.ndarray, risks: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Labels, scores and sites. A site has from half to one and a half times the mean rows."""
        sizes = np.round(self.events / self.prevalence * rng.uniform(0.5, 1.5, len(risks)))
        sites = np.repeat(np.arange(len(risks)), sizes.astype(int))
        cases = rng.integers(len(SPREAD), size=len(sites))
        return rng.random(len(sites)) < risks[sites, cases], scores[sites, cases], sites

    def true_values(self, scores: np.ndarray, risks: np.ndarray) -> pd.DataFrame:
        """The measures of endless sites: both outcomes at each score, weighted by their chance."""
        weights = np.stack([1 - risks, risks], axis=2)
        sites, cases, y = np.indices(weights.shape).reshape(3, -1)
        options = {"sample_weight": weights.ravel(), "threshold": self.threshold, "n_resamples": 0}
        return environment_report(y, scores[sites, cases], groups=sites, **options).iloc[:, 2:]
