"""Patients whose true risk is known, and a Pipeline that has learnt it."""

from functools import cache

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

SITES = ["east", "north", "south", "west"]
NUMBERS = ["age", "lactate", "pressure"]


def risk(X):
    log_odds = 0.05 * (X["age"] - 62) + 0.9 * (X["lactate"] - 2) - 0.03 * (X["pressure"] - 120)
    return expit(log_odds + 1.5 * (X["ward"] == "medical") - 1.8).to_numpy()


def patients(n_rows=2400, seed=1):
    """X, y and each row's site. The sites are alike, and the model never reads "bed"."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "age": rng.normal(62, 12, n_rows),
            "lactate": rng.gamma(4, 0.5, n_rows),
            "pressure": rng.normal(120, 18, n_rows),
            "ward": rng.choice(["medical", "surgical"], n_rows),
            "bed": rng.uniform(size=n_rows),
        }
    )
    y = (rng.uniform(size=n_rows) < risk(X)).astype(int)
    return X, y, np.repeat(SITES, n_rows // len(SITES))


def pipeline(categories=("ward",), handle_unknown="ignore"):
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown=handle_unknown), list(categories)),
        (make_pipeline(SimpleImputer(), StandardScaler()), NUMBERS),
    )
    return make_pipeline(columns, LogisticRegression())


@cache
def model():
    return pipeline().fit(*patients(20_000, seed=0)[:2])
