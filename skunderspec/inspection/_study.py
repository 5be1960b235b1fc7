"""The checked rows and the model's predictions, which every part of an inspection starts from."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from skunderspec._columns import frame_columns
from skunderspec._evidence import count_evidence, find_units
from skunderspec._rows import count_rows, take_rows
from skunderspec._tensors import from_tensor
from skunderspec._validation import (
    check_groups,
    check_sample_weight,
    encode_groups,
    encode_labels,
    quote,
)
from skunderspec.inspection._model import Model, read_model
from skunderspec.metrics._environments import split_by_code
from skunderspec.metrics._numeric import check_column


@dataclass(frozen=True)
class Study:
    """Only rows of positive weight are held."""

    model: Model
    X: Any
    labels: np.ndarray  # positions in the model's classes, or numbers
    predictions: np.ndarray  # (n_samples, n_outputs)
    weights: np.ndarray
    names: np.ndarray  # of the sites
    sites: np.ndarray  # positions in names
    units: np.ndarray  # shared by the rows of a cluster, and by near copies
    X_new: Any = None
    new_predictions: np.ndarray = field(default_factory=lambda: np.empty((0, 1)))

    @property
    def is_numeric(self) -> bool:
        return self.model.classes is None

    @cached_property
    def y_true(self) -> np.ndarray:
        """As the metrics take it beside ``y_prob``."""
        positive = self.model.positive
        return self.labels if positive is None else self.labels == positive

    @property
    def y_prob(self) -> np.ndarray:
        return _squeezed(self.predictions)

    @property
    def y_prob_new(self) -> np.ndarray | None:
        return None if self.X_new is None else _squeezed(self.new_predictions)

    @cached_property
    def targets(self) -> np.ndarray:
        """What a perfect model would give as ``predictions``."""
        n_outputs = self.predictions.shape[1]
        column = self.y_true[:, None]
        return (column if n_outputs == 1 else column == np.arange(n_outputs)).astype(float)

    @cached_property
    def rows_by_site(self) -> list[np.ndarray]:
        return [np.sort(rows) for rows in split_by_code(self.sites)]

    @cached_property
    def units_by_site(self) -> list[float]:
        return [count_evidence(pd.factorize(self.units[rows])[0]) for rows in self.rows_by_site]

    @cached_property
    def new_units(self) -> np.ndarray:
        if self.model.fitted is None:
            return np.arange(len(self.new_predictions))
        return find_units(self.X_new)

    @property
    def n_new_units(self) -> float:
        """The new site's clusters are not known, so they are taken to be of the usual size."""
        usual = len(self.new_predictions) * sum(self.units_by_site) / len(self.sites)
        return max(min(count_evidence(self.new_units), usual), 1)

    def with_new_site(self, X_new: Any) -> Study:
        if X_new is None:
            return self
        X_new = _as_rows(X_new[0] if isinstance(X_new, tuple) and len(X_new) == 1 else X_new)
        if not count_rows(X_new):
            raise ValueError("X_new has no rows. Pass the new site's rows, or leave it out.")
        if self.model.fitted is not None:
            X_new = _like(X_new, self.X)
        return replace(self, X_new=X_new, new_predictions=self.model.predict(X_new))


def read_study(
    owner: str,
    estimator: Any,
    X: Any,
    y: Any,
    groups: Any,
    clusters: Any,
    weights: Any,
    pos_label: Any,
) -> Study:
    if groups is None:
        raise ValueError(f"{owner} compares sites, so groups must give the site of each row.")
    X = _as_rows(X)
    n_rows = count_rows(X)
    weights = check_sample_weight(weights, n_rows)
    names, sites = check_groups(groups, weights)
    model = read_model(estimator, X, y, n_rows, pos_label, owner)
    if model.classes is not None:
        labels = encode_labels(y, model.classes, n_rows)
    elif len(labels := check_column(y, "y")) != n_rows:
        raise ValueError(f"y has {len(labels):,} rows and X has {n_rows:,}. Pass one per row.")
    if clusters is not None:
        clusters = encode_groups(clusters, n_rows, "clusters").codes
    if not weights.all():
        kept = np.flatnonzero(weights)
        X, labels, weights, sites = take_rows(X, kept), labels[kept], weights[kept], sites[kept]
        clusters = None if clusters is None else clusters[kept]
    predictions = model.predict(X)
    units = np.arange(len(labels)) if clusters is None else clusters
    if model.fitted is not None:  # equal scores are no sign of a copied row
        units = find_units(X, clusters, y=labels, sites=sites)
    return Study(model, X, labels, predictions, weights, names, sites, units)


def draw(rows: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """At most ``size`` of the rows, in their order."""
    return rows if len(rows) <= size else np.sort(rng.choice(rows, size, replace=False))


def distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Between the predictions for each row. With several classes, the probability that moves."""
    return np.abs(first - second).sum(axis=1) / min(first.shape[1], 2)


def _squeezed(predictions: np.ndarray) -> np.ndarray:
    return predictions[:, 0] if predictions.shape[1] == 1 else predictions


def _as_rows(X: Any) -> Any:
    """A list of rows becomes an array, in which numbers stay numbers beside text."""
    X = from_tensor(X)
    if not (isinstance(X, list) and X and isinstance(X[0], list | tuple | np.ndarray)):
        return X
    cells = np.array(X, dtype=object)
    if cells.ndim != 2:
        return X
    is_numeric = pd.api.types.infer_dtype(cells.ravel()) in (
        "integer",
        "floating",
        "mixed-integer-float",
    )
    return np.array(X) if is_numeric else cells


def _like(X_new: Any, X: Any) -> Any:
    """The new site's table, with the columns of X in their order."""
    names, new_names = ([name for name, _ in frame_columns(each)] for each in (X, X_new))
    libraries = [type(each).__module__.partition(".")[0] for each in (X, X_new)]
    if (names or new_names) and libraries[0] != libraries[1]:
        raise TypeError(
            f"X is from {libraries[0]} and X_new from {libraries[1]}. Pass one kind of table."
        )
    if names == new_names:
        return X_new
    if lacking := [name for name in names if name not in new_names]:
        raise ValueError(
            f"X_new lacks the columns {quote(lacking)} of X. If the new site does not record "
            "them, add them as missing values."
        )
    return X_new[names] if isinstance(X_new, pd.DataFrame) else X_new.select(names)
