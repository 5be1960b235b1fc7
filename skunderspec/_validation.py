"""Checks of the per-row inputs that estimators and metrics share: weights, labels, groups."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from skunderspec._columns import frame_columns
from skunderspec._searches import refuse_lost_groups
from skunderspec._tensors import from_tensor
from skunderspec._warn import warn
from skunderspec.exceptions import EnvironmentWarning, MissingGroupsWarning

MAX_ENVIRONMENTS = 10_000
# Below this many rows, one label per row may be a toy example instead of a row id.
_ROW_ID_MIN_ROWS = 20


class Environments(NamedTuple):
    """``names[codes]`` gives back each row's label."""

    names: np.ndarray  # (n_environments,), sorted; combinations by their first column, and so on
    codes: np.ndarray  # (n_samples,)


def quote(labels: Iterable[Any], limit: int = 5) -> str:
    """List labels for a message, as the user typed them."""
    shown = [repr(str(label)) if isinstance(label, str) else str(label) for label in labels]
    rest = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest


def check_sample_weight(sample_weight: ArrayLike | None, n_samples: int) -> np.ndarray:
    """Return float64 weights of shape (n_samples,), which callers must not modify."""
    if sample_weight is None:
        return np.ones(n_samples)
    sample_weight = from_tensor(sample_weight)
    if any(isinstance(first, str) for first in np.asarray(sample_weight).flat[:1]):
        raise ValueError("sample_weight holds text. Pass the sites by keyword, as groups=sites.")
    weights = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weights.shape != (n_samples,):
        raise ValueError(
            f"sample_weight has shape {weights.shape}, but there are {n_samples} rows. "
            "Pass one weight per row."
        )
    if weights.min() < 0:
        raise ValueError(
            f"sample_weight is negative in {np.count_nonzero(weights < 0)} rows. "
            "Use 0 to leave a row out."
        )
    if not weights.any():
        raise ValueError("Every sample weight is zero. Give at least one row a positive weight.")
    return weights


def check_labels(y: ArrayLike | None, n_samples: int, name: str = "y") -> np.ndarray:
    """Return class labels as an array of shape (n_samples,)."""
    if y is None:
        raise ValueError(f"This requires {name} to be passed, but the target {name} is None.")
    labels = column_or_1d(from_tensor(y), warn=True)
    _check_one_per_row(labels, n_samples, name)
    _refuse_missing(pd.isna(labels).sum(), name)
    if labels.dtype == object:
        labels = np.asarray(pd.Series(labels, dtype=object).infer_objects())
    if labels.dtype.kind not in "biu":  # always valid, and slow to check
        check_classification_targets(labels)
    return labels


def find_classes(labels: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each row's position among them, which is 0 for a weightless row."""
    classes = np.unique(labels[weights > 0])
    if len(classes) < 2:
        raise ValueError(
            f"y holds only one class, {quote(classes)}, among the rows of positive weight. "
            "A classifier needs rows of at least two classes."
        )
    return classes, np.where(weights > 0, np.searchsorted(classes, labels), 0)


def encode_labels(y: ArrayLike, classes: np.ndarray, n_samples: int, name: str = "y") -> np.ndarray:
    """Return the position of each label in ``classes``; an unknown label is an error."""
    labels = check_labels(y, n_samples, name)
    codes, found = pd.factorize(labels)
    position = {label: index for index, label in enumerate(classes.tolist())}
    unknown = [label for label in found.tolist() if label not in position]
    if unknown:
        raise ValueError(
            f"{name} holds labels that the model does not know: {quote(unknown)}. Its classes "
            f"are {quote(classes, 20)}. Map the labels to those, or drop the rows."
        )
    return np.array([position[label] for label in found.tolist()])[codes]


def check_groups(groups: ArrayLike | None, weights: np.ndarray) -> Environments:
    """Encode each row's environment, by position.

    An environment whose weights are all zero is left out of ``names``, with a warning. Its rows
    get code 0, which is harmless because they weigh nothing.
    """
    n_samples = len(weights)
    if groups is None:
        refuse_lost_groups()
        warn(
            "No groups were given, so all rows are treated as one environment. Pass "
            "groups=sites, and inside a Pipeline or a search first call\n"
            "    sklearn.set_config(enable_metadata_routing=True)",
            MissingGroupsWarning,
        )
        return Environments(np.array([0]), np.zeros(n_samples, dtype=np.intp))
    names, codes = encode_groups(groups, n_samples)
    _refuse_too_many(len(names), n_samples)
    _warn_of_near_twins(names)
    weighted = np.bincount(codes, weights) > 0
    if not weighted.all():
        warn(
            f"Every row of environment {quote(names[~weighted])} has weight 0, so it is left out.",
            EnvironmentWarning,
        )
        names, codes = names[weighted], np.where(weighted, np.cumsum(weighted) - 1, 0)[codes]
    return Environments(names, codes)


def warn_of_weak_environments(
    names: np.ndarray, codes: np.ndarray, classes: np.ndarray | None, *, min_rows: int
) -> None:
    """``codes`` and ``classes`` are those of the rows that have weight."""
    sizes = np.bincount(codes, minlength=len(names))
    faults = {
        "is the only one": np.full(len(names), len(names) == 1),
        f"has fewer than {min_rows} rows": sizes < min_rows,
    }
    if classes is not None:
        some_class = np.zeros(len(names), dtype=classes.dtype)
        some_class[codes] = classes
        faults["has one class only"] = ~np.isin(
            np.arange(len(names)), codes[classes != some_class[codes]]
        )
    found = [f"Environment {quote(names[at])} {fault}." for fault, at in faults.items() if at.any()]
    if found:
        warn(
            f"{' '.join(found)} The result holds for these rows, but says little about a new site. "
            "Add sites or rows, or merge small sites.",
            EnvironmentWarning,
        )


def encode_groups(groups: Any, n_samples: int, name: str = "groups") -> Environments:
    """Encode any per-row labels, such as sites or patients, with no limit on their number.

    Several columns give one label for each combination, such as "North, 2024".
    """
    columns = [_encode_column(column, n_samples, name) for column in _label_columns(groups)]
    _refuse_missing(np.any([column.codes < 0 for column in columns], axis=0).sum(), name)
    return columns[0] if len(columns) == 1 else _combine(columns)


def as_one_column(groups: Any) -> Any:
    """``groups`` for scikit-learn's splitters, which take one column only."""
    columns = [] if groups is None else _label_columns(groups)
    if len(columns) < 2:
        return groups
    names, codes = encode_groups(groups, len(columns[0]))
    return names[codes]


def _label_columns(groups: Any) -> list[np.ndarray]:
    groups = from_tensor(groups)
    if isinstance(groups, pd.MultiIndex):
        groups = groups.to_frame(allow_duplicates=True)
    # Column by column, so that a year beside a float stays an integer.
    if columns := frame_columns(groups):
        return [np.asarray(column) for _, column in columns]
    # A list goes through object, or NumPy would turn a NaN among strings into "nan".
    labels = np.asarray(groups, dtype=object if isinstance(groups, list | tuple) else None)
    return list(labels.T) if labels.ndim == 2 and labels.shape[1] else [labels]


def _encode_column(labels: np.ndarray, n_samples: int, name: str) -> Environments:
    """A missing or blank label gets the code -1."""
    _check_one_per_row(labels, n_samples, name)
    codes, names = pd.factorize(labels, sort=True)
    blank = [i for i, label in enumerate(names) if isinstance(label, str) and not label.strip()]
    if blank:
        codes[np.isin(codes, blank)] = -1
    return Environments(_without_objects(names) if names.dtype == object else names, codes)


def _combine(columns: list[Environments]) -> Environments:
    codes = np.zeros_like(columns[0].codes)
    for column in columns:
        _, firsts, codes = np.unique(
            codes * len(column.names) + column.codes, return_index=True, return_inverse=True
        )
    parts = [pd.Index(column.names[column.codes[firsts]]) for column in columns]
    names = [", ".join(row) for row in zip(*(part.astype(str) for part in parts), strict=True)]
    if len(set(names)) < len(names):  # a comma in a label, or 1 beside "1"
        names = [", ".join(map(repr, row)) for row in zip(*parts, strict=True)]
    return Environments(np.array(names), codes)


def _without_objects(names: np.ndarray) -> np.ndarray:
    """Give labels of one kind a plain dtype, which every format can store."""
    kind = pd.api.types.infer_dtype(names)
    if kind in ("string", "integer", "floating", "boolean"):
        return np.array(names.tolist())
    if kind == "date":
        return names.astype("datetime64[D]")
    return names


def _check_one_per_row(labels: np.ndarray, n_samples: int, name: str) -> None:
    if labels.shape != (n_samples,):
        raise ValueError(
            f"{name} has shape {labels.shape}, which is inconsistent with the {n_samples} rows. "
            "Pass one label per row."
        )


def _refuse_missing(n_missing: int, name: str) -> None:
    if n_missing:
        raise ValueError(
            f"{name} is missing (None, NaN or blank) in {n_missing} "
            f"{'row' if n_missing == 1 else 'rows'}. Fill in the labels or drop those rows."
        )


def _refuse_too_many(n_environments: int, n_samples: int) -> None:
    if n_samples >= _ROW_ID_MIN_ROWS and n_environments > n_samples / 2:
        raise ValueError(
            f"groups has {n_environments:,} distinct values in {n_samples:,} rows, so it looks "
            "like a row id. Pass the site or environment that each row comes from."
        )
    if n_environments > MAX_ENVIRONMENTS:
        raise ValueError(
            f"groups has {n_environments:,} environments, and the limit is "
            f"{MAX_ENVIRONMENTS:,}. Merge small sites, for example by region."
        )


def _warn_of_near_twins(names: np.ndarray) -> None:
    spellings = defaultdict(list)
    for name in names:
        spellings[" ".join(str(name).casefold().split())].append(name)
    twins = [quote(group) for group in spellings.values() if len(group) > 1]
    if twins:
        warn(
            "These environments differ only in letter case, spacing or type, and are kept apart: "
            f"{'; '.join(twins[:5])}. If they are one site, give them one spelling.",
            EnvironmentWarning,
        )
