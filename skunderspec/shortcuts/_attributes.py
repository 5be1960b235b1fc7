"""Attributes that the user knows, in all rows or in some, as cues."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import cohen_kappa_score

from skunderspec._columns import frame_columns
from skunderspec._tensors import from_tensor
from skunderspec.shortcuts._column_cues import MAX_LEVELS, split_numbers
from skunderspec.shortcuts._cue import Cue, Sample
from skunderspec.shortcuts._search import Search
from skunderspec.shortcuts._weights import UNKNOWN

MAX_ATTRIBUTES, _MAX_VALUES = 50, 100
_MIN_KAPPA = 0.5  # of inferred and known values, for the gaps to be filled


@dataclass
class AttributeCue:
    cue: Cue
    known: np.ndarray  # for all rows, not only the sample's
    is_inferred: bool  # whether its gaps are filled from X


def check_attributes(attributes: Any, n_samples: int) -> dict[str, pd.Series]:
    """Each attribute by name, with NaN where it is unknown."""
    if attributes is None:
        return {}
    attributes = from_tensor(attributes)
    if isinstance(attributes, Mapping):
        columns = list(attributes.items())
    elif not (columns := frame_columns(attributes)):
        name = getattr(attributes, "name", None) or "attribute"
        is_plain = isinstance(attributes, list | tuple)
        array = np.asarray(attributes, dtype=object if is_plain else None)
        if array.ndim == 2:
            columns = [(f"attribute {at}", column) for at, column in enumerate(array.T)]
        else:
            columns = [(name, attributes if isinstance(attributes, pd.Series) else array)]
    if len(columns) > MAX_ATTRIBUTES:
        raise ValueError(
            f"attributes has {len(columns):,} columns, and the limit is {MAX_ATTRIBUTES}. Pass "
            "those that might be shortcuts."
        )
    return {str(name): _check_column(str(name), column, n_samples) for name, column in columns}


def _check_column(name: str, column: Any, n_samples: int) -> pd.Series:
    if np.shape(column) != (n_samples,):
        raise ValueError(
            f"The attribute {name!r} has shape {np.shape(column)}, but there are {n_samples} "
            "rows. Pass one value per row, with None or NaN where it is unknown."
        )
    series = pd.Series(column if isinstance(column, pd.Series | list) else np.asarray(column))
    series = series.reset_index(drop=True).infer_objects()
    if not pd.api.types.is_numeric_dtype(series):
        series = series.mask(series.astype(str).str.strip() == "")
    n_values = series.nunique()
    if n_values < 2:
        raise ValueError(
            f"The attribute {name!r} has {n_values} distinct known values. Give it for some rows "
            "of at least two values, or leave it out."
        )
    if n_values > _MAX_VALUES and not pd.api.types.is_numeric_dtype(series):
        raise ValueError(
            f"The attribute {name!r} has {n_values:,} distinct values, and the limit is "
            f"{_MAX_VALUES}. Merge rare ones. If they name patients, pass them as clusters."
        )
    return series


def attribute_cue(name: str, column: pd.Series, rows: np.ndarray, search: Search) -> AttributeCue:
    """The cue for an attribute. ``rows`` are the sample's positions in it."""
    sample = search.sample
    known, levels = _encode(name, column, rows, sample)
    here = known[rows]
    is_known = here != UNKNOWN
    if len(np.unique(here[is_known])) < 2:
        raise ValueError(
            f"The attribute {name!r} has fewer than two values in the rows that are searched. "
            "Give it for more rows of positive weight, or leave it out."
        )
    found = search.model.complete(here, len(levels), search.hidden)
    description, is_inferred = levels[-1] if len(levels) == 2 else f"the value of {name}", False
    if np.any(known == UNKNOWN):
        is_inferred = cohen_kappa_score(here[is_known], found.values[is_known]) >= _MIN_KAPPA
        others = "inferred in the others" if is_inferred else "X does not show it in the others"
        description += f" (known in {np.count_nonzero(known != UNKNOWN):,} rows; {others})"
    values = np.where(is_known, here, found.values) if is_inferred else here
    cue = Cue(sample, "attribute", name, description, levels, values, found.reader)
    return AttributeCue(cue, known, bool(is_inferred))


def _encode(
    name: str, column: pd.Series, rows: np.ndarray, sample: Sample
) -> tuple[np.ndarray, list[str]]:
    if pd.api.types.is_numeric_dtype(column) and column.nunique() > MAX_LEVELS:
        numbers = column.to_numpy(np.float64, na_value=np.nan)
        edges, levels, _ = split_numbers(numbers[rows], sample, name)
        return np.where(np.isnan(numbers), UNKNOWN, np.searchsorted(edges, numbers)), levels
    codes, values = pd.factorize(column, sort=True)
    words = [f"{value:g}" if isinstance(value, float) else repr(value) for value in values.tolist()]
    return codes, [f"{name} is {word}" for word in words]
