"""The real data sets, read from the folder that SKUNDERSPEC_DATA names."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

DATA = Path(os.environ.get("SKUNDERSPEC_DATA", Path(__file__).parents[2] / "shared" / "data"))
ENVIRONMENT_SETS = (
    "heart_disease",
    "ist_stroke",
    "bank_marketing",
    "amazon_sentiment",
    "gas_sensor_drift",
    "pacs_resnet18",
)
# These shaped no default of 0.2.0.
FURTHER_SETS = (
    "weather_aus",
    "diabetes_readmission",
    "office_caltech10_surf",
    "crc_microbiome",
    "abide_freesurfer",
    "ham10000_pixels",
)


class RealData(NamedTuple):
    X: Any  # a DataFrame or an array, as it was saved
    y: np.ndarray
    groups: np.ndarray
    preprocessor: Any  # unfitted; turns X into numbers


def load_environments(name: str) -> RealData:
    stem = DATA / "environments" / name
    if stem.with_suffix(".npz").exists():
        arrays = np.load(stem.with_suffix(".npz"))
        X = arrays["X"].astype(np.float32)
        if name == "office_caltech10_surf":
            X = np.sqrt(X / X.sum(axis=1, keepdims=True))
        elif name == "crc_microbiome":
            X = np.log10(X + 1e-5)
        return RealData(X, arrays["y"], arrays["groups"], StandardScaler())
    table = pd.read_csv(stem.with_suffix(".csv.gz"))
    y, groups = table.pop("y").to_numpy(), table.pop("group").to_numpy()
    table = table.drop(columns="Date", errors="ignore")  # or it would become 3,000 columns
    return RealData(table, y, groups, _table_preprocessor(table))


def load_clusters(name: str) -> np.ndarray | None:
    """Each row's patient, where a data set names them."""
    path = (DATA / "environments" / name).with_suffix(".npz")
    return np.load(path).get("patient") if path.exists() else None


def _table_preprocessor(table: pd.DataFrame) -> ColumnTransformer:
    if "text" in table:
        words = TfidfVectorizer(min_df=5, max_features=5000, sublinear_tf=True)
        return ColumnTransformer([("words", words, "text")])
    numbers = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    categories = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    return ColumnTransformer(
        [
            ("numbers", numbers, make_column_selector(dtype_include="number")),
            ("categories", categories, make_column_selector(dtype_exclude="number")),
        ]
    )
