"""Small data sets whose shortcuts are known."""

import numpy as np
import pandas as pd
from scipy.stats import special_ortho_group
from sklearn.utils import Bunch


def embedding(agreements, n_rows=600, n_classes=2, prevalence=None, seed=0):
    """A site for each row of ``agreements``, and a cue for each column, mixed into 24 features.

    The label shows faintly and the cues clearly. An agreement of None is chance.
    """
    rng, agreements = np.random.default_rng(seed), np.array(agreements, dtype=float, ndmin=2)
    groups = np.repeat(np.arange(len(agreements)), n_rows)
    y = rng.choice(n_classes, len(groups), p=prevalence)
    chances = np.nan_to_num(agreements, nan=1 / n_classes)[groups]
    others = (y[:, None] + rng.integers(1, n_classes, chances.shape)) % n_classes
    cues = np.where(rng.random(chances.shape) < chances, y[:, None], others)
    parts = np.hstack([1.4 * np.eye(n_classes)[y], *(4 * np.eye(n_classes)[cues.T])])
    X = rng.normal(size=(len(y), 24)) + np.pad(parts, [(0, 0), (0, 24 - parts.shape[1])])
    return Bunch(X=X @ special_ortho_group.rvs(24, random_state=0), y=y, cues=cues, groups=groups)


def hospital(n_rows=1500, seed=0):
    """Lactate is measured mostly in the sick at North, and at random at South. Pulse is sound."""
    rng = np.random.default_rng(seed)
    sick, site = rng.random(n_rows) < 0.4, rng.choice(["North", "South"], n_rows, p=[0.7, 0.3])
    ordered = rng.random(n_rows) < np.where(site == "North", np.where(sick, 0.97, 0.1), 0.5)
    X = pd.DataFrame(
        {
            "pulse": rng.normal(80 + 12 * sick, 10).round(),
            "lactate": np.where(ordered, rng.normal(2, 0.5, n_rows), np.nan),
            "ward": rng.choice(["east", "west", "north wing"], n_rows),
            "admitted": pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(n_rows), "D"),
            "site": site,
        }
    )
    return Bunch(X=X, y=np.where(sick, "sick", "well"), groups=site, ordered=ordered)


def noisy_labels(rates, n_rows, coef=(3, -2), seed=0):
    """Sites that differ only in the share of their labels that are flipped."""
    rng = np.random.default_rng(seed)
    X, groups = rng.normal(size=(n_rows, 4)), rng.integers(len(rates), size=n_rows)
    y = rng.logistic(size=n_rows) < X[:, :2] @ coef
    return Bunch(X=X, y=y ^ (rng.random(n_rows) < np.take(rates, groups)), groups=groups)
