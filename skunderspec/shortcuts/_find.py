"""The public function: check the input, search a sample of it, and read the cues in all rows."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline
from sklearn.utils import check_random_state
from tqdm.auto import tqdm

from skunderspec._columns import naming_text_columns
from skunderspec._evidence import find_units, sample_rows
from skunderspec._parameters import (
    BOOLEAN,
    N_JOBS,
    NONE,
    RANDOM_STATE,
    Rule,
    check_parameter,
    integer,
)
from skunderspec._rows import count_rows
from skunderspec._table import TableVectorizer
from skunderspec._validation import (
    Environments,
    check_groups,
    check_labels,
    check_sample_weight,
    encode_groups,
    find_classes,
)
from skunderspec.shortcuts._attributes import attribute_cue, check_attributes
from skunderspec.shortcuts._column_cues import Columns
from skunderspec.shortcuts._cue import Sample
from skunderspec.shortcuts._features import Block, Features, as_rows, select_rows
from skunderspec.shortcuts._record import no_cues, record_cues
from skunderspec.shortcuts._report import ShortcutReport
from skunderspec.shortcuts._search import Search
from skunderspec.shortcuts._target import Target
from skunderspec.shortcuts._trials import (
    PRIOR_VARIANCE,
    is_trainable_classifier,
    seeded_clone,
)
from skunderspec.shortcuts._weights import UNKNOWN

MAX_CLASSES, MAX_DENSE_CELLS = 200, 300_000_000
MAX_CUES, MAX_SAMPLES, MOST_CUES = 5, 10_000, 50

_MIN_CLASS_ROWS = 8

VERBOSE = BOOLEAN | integer(0)
_RULES = {
    "estimator": NONE
    | Rule(
        "an unfitted classifier, or a Pipeline that ends in one (not frozen, and with no "
        "precomputed kernel)",
        is_trainable_classifier,
    ),
    "max_cues": integer(1, MOST_CUES),
    "max_samples": integer(100),
    "n_jobs": N_JOBS,
    "random_state": RANDOM_STATE,
    "verbose": VERBOSE,
}


def find_shortcuts(
    X: Any,
    y: ArrayLike,
    *,
    estimator: Any = None,
    groups: ArrayLike | None = None,
    X_unlabeled: Any = None,
    attributes: Any = None,
    clusters: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    random_state: int | np.random.RandomState | None = None,
    feature_names: Sequence[str] | None = None,
    max_cues: int = MAX_CUES,
    max_samples: int = MAX_SAMPLES,
    n_jobs: int | None = None,
    verbose: bool = False,
) -> ShortcutReport:
    """List the cues that a model leans on, and say which are shown to be shortcuts.

    A *cue* is something that agrees with the label in most rows: a column, a gap, a word, or a
    pattern in an embedding that is inferred from ``X`` and ``y`` alone. One site's rows cannot
    tell a shortcut from a sound predictor, so a cue that the model leans on is only a *suspect*.
    It is a *shortcut* if ``groups`` or ``X_unlabeled`` show that its relation to the label
    changes. See :doc:`/shortcuts`.

    Parameters
    ----------
    X : array, sparse matrix, data frame or list of texts, with n_samples rows
        A frame may hold strings, dates and gaps. Other rows, such as file names, need a Pipeline
        as ``estimator``, and cues are then sought in what its last step is given.
    y : array-like of shape (n_samples,)
        The class labels, of at most 200 classes.
    estimator : classifier or Pipeline, default=None
        The model whose reliance is measured. Copies of it are fitted, at most 4 times for each cue
        and 8 times more. None is a regularised linear classifier.
    groups : array-like of shape (n_samples,) or (n_samples, n_columns), default=None
        The site of each row.
    X_unlabeled : like X, or a tuple of one such, default=None
        Rows from where the model will be used.
    attributes : array-like, data frame or dict of columns, default=None
        What you know about the rows, such as sex or the scanner, with None or NaN where it is
        unknown. Each gets a row of the table. A few dozen known rows are enough if ``X`` shows the
        attribute clearly.
    clusters : array-like of shape (n_samples,), default=None
        Labels of rows that belong together, such as a patient's. They stay in one fold and count
        as one piece of evidence, as near copies of a row do untold.
    sample_weight : array-like of shape (n_samples,), default=None
        How much each row matters. Its scale changes nothing, and rows of weight 0 are left out.
    random_state : int, RandomState or None, default=None
        Seed of the sample and the folds, and of an ``estimator`` that has no seed of its own.
    feature_names : sequence of str, default=None
        Names for the columns of an array, such as a text vectoriser's words.
    max_cues : int, default=5
        The most cues to list, beside the ``attributes``.
    max_samples : int, default=10_000
        The most rows that are searched, with as many of each class as possible. The cues are then
        read in all rows.
    n_jobs : int or None, default=None
        How many of the 4 folds of ``estimator`` are fitted at once.
    verbose : bool, default=False
        Whether to show progress.

    Returns
    -------
    report : ShortcutReport

    See Also
    --------
    skunderspec.ReweightedClassifier : Trains a classifier without the shortcuts.

    References
    ----------
    Teney, Peyrard and Abbasnejad, "Predicting is not Understanding: Recognizing and Addressing
    Underspecification in Machine Learning".

    Wald, Feder, Greenfeld and Shalit, "On Calibration and Out-of-domain Generalization".

    Examples
    --------
    The second feature is right in 90% and 80% of the rows of two sites, and the first in 75% of
    both.

    >>> from skunderspec.datasets import make_two_bit
    >>> from skunderspec.shortcuts import find_shortcuts
    >>> data = make_two_bit(2000, random_state=0)
    >>> report = find_shortcuts(data.X, data.y, groups=data.groups, random_state=0)
    >>> report.table[["name", "agreement", "gain", "verdict"]].round(2)
      name  agreement  gain   verdict
    0   x1       0.85  0.24  shortcut
    1   x0       0.74  0.00  harmless
    """
    given = locals()
    for name, rule in _RULES.items():
        check_parameter(name, given[name], rule)
    X = as_rows(X)
    labels = check_labels(y, count_rows(X))
    weights = check_sample_weight(sample_weight, len(labels))
    return search_rows(
        X,
        labels,
        weights,
        None if groups is None else check_groups(groups, weights),
        estimator=estimator,
        X_unlabeled=X_unlabeled,
        attributes=attributes,
        clusters=clusters,
        rng=check_random_state(random_state),
        feature_names=feature_names,
        lists_tied=True,
        max_cues=max_cues,
        max_samples=max_samples,
        n_jobs=n_jobs,
        verbose=verbose,
    )


def search_rows(
    X: Any,
    labels: np.ndarray,
    weights: np.ndarray,
    sites: Environments | None,
    *,
    rng: np.random.RandomState,
    estimator: Any = None,
    X_unlabeled: Any = None,
    attributes: Any = None,
    clusters: ArrayLike | None = None,
    feature_names: Sequence[str] | None = None,
    required: Sequence[str] = (),
    lists_tied: bool = False,
    max_cues: int = MAX_CUES,
    max_samples: int = MAX_SAMPLES,
    n_jobs: int | None = None,
    verbose: bool = False,
) -> ShortcutReport:
    """`find_shortcuts` for checked labels, weights and sites.

    ``required`` columns are always listed. ``lists_tied`` adds the search for cues that never
    fail, which no weights can remove.
    """
    all_classes, all_codes = find_classes(labels, weights)
    all_codes = np.where(weights > 0, all_codes, UNKNOWN)
    searched, classes, codes = _without_tiny_classes(all_classes, all_codes)
    _refuse_beyond_limits(X, len(classes), max_samples)
    known = check_attributes(attributes, len(codes))
    sites = sites if sites is not None and len(sites.names) > 1 else None
    X_unlabeled, seed = _unpack(X_unlabeled), rng.randint(2**31 - 1)
    estimator = None if estimator is None else seeded_clone(estimator, rng)

    with tqdm(desc="reading the rows", unit=" steps", disable=not verbose, leave=False) as bar:

        def step(description: str) -> None:
            bar.set_description(description, refresh=False)
            bar.update()

        rows = _draw_sample(codes, known, max_samples, seed)
        X_sample, y = select_rows(X, rows), codes[rows]
        if clusters is not None:
            clusters = encode_groups(clusters, len(codes), "clusters").codes[rows]
        site_codes = None if sites is None else sites.codes[rows]
        sample = _make_sample(X_sample, y, weights[rows], clusters, site_codes)
        features, phrases = _make_features(X_sample, classes[y], sample, estimator, feature_names)
        recorded, method = no_cues(len(codes)), "upweight"
        if phrases:
            columns = Columns(features.vectorizer, features.fit_read(X_sample, y), phrases, sample)
            target = _read_target(X_unlabeled, features, max_samples, seed)
            search = Search(columns, target, seed, step)
            given = [attribute_cue(*item, rows, search) for item in known.items()]
            findings = search.screen([each.cue for each in given], max_cues, list(required))
            findings = search.add_tied(findings, max_cues) if lists_tied else findings
            if estimator is not None:
                with naming_text_columns(X_sample):
                    findings, method = search.retry(findings, estimator, X_sample, classes, n_jobs)
            elif search.model.ridge.is_reduced:  # the screening saw the main axes alone
                linear = LogisticRegression(C=PRIOR_VARIANCE / features.scaling.total_variance)
                findings, _ = search.retry(findings, linear, columns.block.scaled, classes, n_jobs)
            step("reading the cues in all rows")
            blocks = chain([(rows, columns.block)], _other_blocks(features, X, codes, rows))
            recorded = record_cues(findings, given, blocks, codes, rows, sites)
    return ShortcutReport(
        classes=all_classes,
        environments=None if sites is None else sites.names,
        values=recorded.values,
        _cues=[cue.for_all_classes(searched) for cue in recorded.cues],
        _features=features if recorded.cues else None,
        _y=all_codes,
        _weights=weights.copy(),
        _sites=None if sites is None else sites.codes,
        _clarity=recorded.clarity,
        _method=method,
        _has_target=X_unlabeled is not None,
    )


def _without_tiny_classes(
    classes: np.ndarray, y: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mask of the classes to search, their labels for the trials, and the rows' new codes.

    Every class counts alike in the search, so one of a few rows would drown the others in noise.
    """
    searched = np.bincount(y[y != UNKNOWN]) >= _MIN_CLASS_ROWS
    if searched.sum() < 2 or searched.all():
        return np.ones_like(searched), classes, y
    codes = np.append(np.where(searched, np.cumsum(searched) - 1, UNKNOWN), UNKNOWN)[y]
    are_codes = classes.dtype.kind in "iu" and np.array_equal(classes, np.arange(len(classes)))
    return searched, np.arange(searched.sum()) if are_codes else classes[searched], codes


def _other_blocks(
    features: Features, X: Any, y: np.ndarray, sampled: np.ndarray
) -> Iterator[tuple[np.ndarray, Block]]:
    """The labelled rows beyond the sample, and then those that are left out."""
    is_other = y != UNKNOWN
    is_other[sampled] = False
    yield from features.blocks(X, np.flatnonzero(is_other))
    yield from features.blocks(X, np.flatnonzero(y == UNKNOWN))


def _refuse_beyond_limits(X: Any, n_classes: int, max_samples: int) -> None:
    if n_classes > MAX_CLASSES:
        raise ValueError(
            f"y has {n_classes:,} classes, and the search for shortcuts takes at most "
            f"{MAX_CLASSES}. Merge classes, or search for one against the rest."
        )
    shape: Any = getattr(X, "shape", ())
    if len(shape) > 1 and not hasattr(X, "nnz"):
        n_rows, n_columns = min(shape[0], max_samples), int(np.prod(shape[1:]))
        if n_rows * n_columns > MAX_DENSE_CELLS:
            raise ValueError(
                f"The search would hold {n_rows:,} rows of {n_columns:,} columns, and the limit is "
                f"{MAX_DENSE_CELLS:,} cells. Reduce the columns, for example to an embedding, or "
                "lower max_samples."
            )


def _draw_sample(y: np.ndarray, known: dict[str, pd.Series], size: int, seed: int) -> np.ndarray:
    """Sorted positions of rows of positive weight, with as many of each class as can be had.

    Every measure averages over the classes, so their shares in the sample do not matter. Rows with
    an attribute that few have come first.
    """
    rows = np.flatnonzero(y != UNKNOWN)
    if len(rows) <= size:
        return rows
    rows = np.random.default_rng(seed).permutation(rows)
    ranks = pd.Series(rows).groupby(y[rows]).cumcount().to_numpy().copy()
    for column in known.values():
        is_known = column.notna().to_numpy()[rows]
        ranks[np.flatnonzero(is_known)[: size // 10 // len(known)]] = 0
    return np.sort(rows[np.argsort(ranks, kind="stable")[: max(size, np.sum(ranks == 0))]])


def _make_sample(
    X: Any, y: np.ndarray, weights: np.ndarray, clusters: Any, sites: np.ndarray | None
) -> Sample:
    units, relative = find_units(X, clusters, y=y, sites=sites), weights / weights.max()
    return Sample(y, relative / relative.mean(), units, sites)


def _make_features(
    X: Any, labels: np.ndarray, sample: Sample, estimator: Any, names: Sequence[str] | None
) -> tuple[Features, list[str]]:
    """The features, and each of them in words."""
    vectorizer, encoder = TableVectorizer(X, sample.units), None
    is_opaque = not len(vectorizer.columns) and "number" not in vectorizer.types
    is_opaque &= getattr(X, "shape", ())[1:] != (0,)  # the estimator has its own words for that
    if is_opaque and isinstance(estimator, Pipeline) and len(estimator) > 1:
        encoder = clone(estimator[:-1])
        X = encoder.fit_transform(X, labels)
        with suppress(AttributeError):  # not every step knows its output's names
            names = encoder.get_feature_names_out() if names is None else names
        vectorizer = TableVectorizer(X, sample.units)
    elif is_opaque:
        raise ValueError(
            "X has no numbers, and no values or words that recur, in which to look for cues. Pass "
            "features, or as estimator a Pipeline whose first steps compute them."
        )
    if names is not None:
        if len(names) != len(vectorizer.types):
            raise ValueError(
                f"feature_names has {len(names):,} names, but X has {len(vectorizer.types):,} "
                "columns. Pass one name for each."
            )
        if vectorizer.column_names is None:
            vectorizer.column_names = [str(name) for name in names]
    return Features(vectorizer, encoder), vectorizer.describe(X)


def _unpack(X_unlabeled: Any) -> Any:
    """A search slices any argument that is as long as X, but not a tuple of one."""
    if isinstance(X_unlabeled, tuple) and len(X_unlabeled) == 1:
        X_unlabeled = X_unlabeled[0]
    return None if X_unlabeled is None else as_rows(X_unlabeled)


def _read_target(X: Any, features: Features, max_samples: int, seed: int) -> Target | None:
    if X is None:
        return None
    if not count_rows(X):
        raise ValueError("X_unlabeled has no rows. Pass some, or None.")
    X = select_rows(X, sample_rows(count_rows(X), max_samples, seed))
    return Target(features.read(X, "X_unlabeled"), find_units(X))
