"""Why a model does better or worse at one site than at the others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from tqdm import trange

from skunderspec._parameters import BOOLEAN, NONE, check_parameter, integer, one_of
from skunderspec._saving import Saved
from skunderspec._validation import quote
from skunderspec.inspection._cells import column_names, why_no_columns
from skunderspec.inspection._gaps import GAP_COLUMNS, split_gaps
from skunderspec.inspection._moves import ColumnResult, ColumnSearch
from skunderspec.inspection._study import Study, read_study
from skunderspec.inspection._wording import column_title, line_width, site_titles
from skunderspec.metrics._decisions import THRESHOLD
from skunderspec.metrics._measures import AT_THRESHOLD, NUMERIC, TITLES
from skunderspec.metrics._resampling import make_rng

VERBOSE = BOOLEAN | integer(0)
_OF_CLASSES = ("brier", "log_loss", "accuracy", "auc", "observed_expected", *AT_THRESHOLD)
_MOST_SITES = 500
_WRONG_VALUES = ("codes", "units", "impossible")
_SECONDARY = 0.2  # of the site's largest move
_MOST_REASONS, _MOST_SUSPECTS, _MOST_SHOWN = 3, 10, 12


@dataclass(frozen=True, eq=False, repr=False)
class EnvironmentExplanation(Saved):
    """What :func:`explain_environments` returns. It prints the largest gaps and their reasons.

    Attributes
    ----------
    table : DataFrame
        One row per site: the metric's ``value`` there and in the rows of the ``others``, and their
        difference, ``gap = case_mix + relation``. The new site comes last, as "new", and has only
        ``others`` and ``case_mix``.
    columns : DataFrame
        One row per site and one column per column of X: the mean absolute change of the site's
        predictions when that column is given the distribution that it has elsewhere.
    reasons : DataFrame
        Up to three rows per site, faults first, and a fourth if another column moves the
        predictions most. ``column`` and ``move`` are from
        ``columns``, and ``description`` says what differs. ``is_fault`` marks what looks like
        another way of recording: gaps, other units, new or swapped codes, a constant, or values
        outside the other sites' range.
    site_columns : list
        The columns that the model reads, and that alone tell which site a row is from.
    metric : str
        The measure in ``table``.
    note : str or None
        Why ``columns`` is empty, if it is.
    """

    table: pd.DataFrame
    columns: pd.DataFrame
    reasons: pd.DataFrame
    site_columns: list[Any]
    metric: str
    note: str | None = None

    def _reasons_at(self, position: int) -> pd.DataFrame:
        return self.reasons[self.reasons.index == self.table.index[position]]

    def __repr__(self) -> str:
        size = self.table["gap"].abs().mask(self.table["value"].isna(), np.inf).to_numpy()
        shown = self.table.iloc[np.argsort(-size, kind="stable")[:_MOST_SHOWN]]
        titles = site_titles(shown.index)
        cells = shown.set_axis(titles).to_string(float_format="{:z.3f}".format, na_rep="")
        lines = [f"{TITLES[self.metric]} at each site and at the others", cells]
        if len(shown) < len(self.table):
            lines.append(f"and {len(self.table) - len(shown):,} more, with smaller gaps")
        sentences = [
            f"{title}: {'; '.join(self.reasons['description'][self.reasons.index == site])}."
            for site, title in zip(shown.index, titles, strict=True)
            if site in self.reasons.index
        ]
        sentences += [f"{column_title(name)} names the site." for name in self.site_columns]
        sentences += [f"The columns were not examined. {self.note}"] if self.note else []
        wrapped = [fill(each, line_width(), subsequent_indent="  ") for each in sentences]
        return "\n".join([*lines, "", *wrapped]).rstrip()


def explain_environments(
    estimator: Any,
    X: Any,
    y: ArrayLike,
    *,
    groups: ArrayLike,
    X_new: Any = None,
    metric: str = "brier",
    threshold: float | None = None,
    clusters: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    pos_label: Any = None,
    random_state: int | np.random.RandomState | None = 0,
    verbose: bool = False,
) -> EnvironmentExplanation:
    """Split each site's gap to the others into case mix and relation, and name the columns.

    ``gap = case_mix + relation``. The case mix is the gap that the site would have if a given
    prediction meant the same there as at the other sites, so it comes from easier or harder cases.
    The rest comes from a changed relation between the predictions and the outcome.

    Each column is then mapped onto its distribution at the other sites, missing values included,
    to see how far the site's predictions move.

    Parameters
    ----------
    estimator : fitted classifier or regressor, or "precomputed"
        A model or Pipeline, frozen or not, or a :class:`~skunderspec.calibration.ModelAdapter`.
        It is only asked to predict. With "precomputed", X holds the predictions.
    X : object with n_samples rows
        Whatever the model takes, in rows that it was not trained on. The columns are examined in
        a data frame or an array of up to 2,000 of them, and in a list of texts, for up to 500
        sites.
    y : array-like of shape (n_samples,)
        The class labels, or the numeric target.
    groups : array-like of shape (n_samples,)
        Each row's site. At least two are needed, or one beside ``X_new``.
    X_new : object like X, default=None
        The rows of a new site. Without labels they show its case mix and columns, but not its
        relation.
    metric : str, default="brier"
        "brier", "log_loss", "accuracy", "auc" or "observed_expected", and with a ``threshold``
        "sensitivity", "specificity", "ppv", "npv" or "net_benefit". For a numeric target, "rmse",
        "mae", "bias", "slope" or "r2"; the default then means "rmse".
    threshold : float, default=None
        The probability from which a row counts as positive, for the metrics that need one.
    clusters : array-like of shape (n_samples,), default=None
        Labels such as patient ids. A difference is put in words only if there are enough
        clusters to show it.
    sample_weight : array-like of shape (n_samples,), default=None
        The importance of each row in the metric and in the mean change of the predictions.
    pos_label : label, default=None
        The class to set against the rest. By default the second of two classes.
    random_state : int, RandomState or None, default=0
        Draws the rows, at most 500 of each site, on which the columns are changed.
    verbose : bool, default=False
        Whether to show a progress bar.

    Returns
    -------
    EnvironmentExplanation
        With ``table``, ``columns`` and ``reasons``.

    References
    ----------
    Cai, Namkoong and Yadlowsky, "Diagnosing Model Performance Under Distribution Shift".

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> from sklearn.linear_model import LogisticRegression
    >>> from skunderspec.inspection import explain_environments
    >>> rng = np.random.default_rng(0)
    >>> X = pd.DataFrame({"age": rng.normal(60, 10, 4000), "lactate": rng.gamma(4, 0.5, 4000)})
    >>> y = rng.logistic(size=4000) < 0.1 * X["age"] + X["lactate"] - 9
    >>> model = LogisticRegression().fit(X[:1000], y[:1000])
    >>> X, y, sites = X[1000:].copy(), y[1000:], np.repeat(["east", "north", "west"], 1000)
    >>> X.loc[sites == "west", "lactate"] *= 9  # mg/dL in place of mmol/L
    >>> explain_environments(model, X, y, groups=sites)
    Brier score at each site and at the others
           value  others    gap  case_mix  relation
    west   0.648   0.159  0.490    -0.155     0.645
    north  0.155   0.406 -0.250    -0.226    -0.024
    east   0.163   0.402 -0.239    -0.224    -0.015
    <BLANKLINE>
    west: lactate is about 8.8 times as large as elsewhere, as if in other units.
    """
    check_parameter("verbose", verbose, VERBOSE)
    check_parameter("threshold", threshold, NONE | THRESHOLD)
    rng = make_rng(random_state)
    study = read_study(
        "explain_environments", estimator, X, y, groups, clusters, sample_weight, pos_label
    )
    return explain(study.with_new_site(X_new), metric, threshold, rng, verbose)


def explain(
    study: Study,
    metric: str,
    threshold: float | None,
    rng: np.random.Generator,
    verbose: bool,
    ignored: Sequence[int] = (),
) -> EnvironmentExplanation:
    if len(study.names) + (study.X_new is not None) < 2:
        raise ValueError(
            f"There is only one site, {quote(study.names)}, and nothing to compare it with. Pass "
            "the rows of two or more sites, or those of a new site as X_new."
        )
    squared_error = "rmse" if study.is_numeric else "brier"
    metric = squared_error if metric == "brier" else metric
    check_parameter("metric", metric, one_of(*(NUMERIC if study.is_numeric else _OF_CLASSES)))
    if metric in AT_THRESHOLD and threshold is None:
        raise ValueError(f"metric={metric!r} needs a threshold. Pass one, such as threshold=0.2.")
    index = _site_index(study)
    table = pd.DataFrame(split_gaps(study, metric, threshold, ignored), index, GAP_COLUMNS)

    note = _why_no_columns(study)
    names, results = [], []
    if note is None:
        gaps = (
            table.to_numpy()
            if metric == squared_error
            else split_gaps(study, squared_error, None, ignored)
        )
        worst = np.argsort(-gaps[:, -1])[:_MOST_SUSPECTS]
        names = column_names(study.X)
        search = ColumnSearch(study, len(names), worst[gaps[worst, -1] > 0], rng)
        progress = trange(len(names), desc="Columns", disable=not verbose, leave=False)
        results = search.run(names, progress)
    moves = np.reshape([result.moves for result in results], (len(names), len(index))).T
    named = list(zip(names, results, strict=True))
    return EnvironmentExplanation(
        table,
        pd.DataFrame(moves, index, pd.Index(names, tupleize_cols=False)),
        _reasons(named, index),
        [name for name, each in named if each.names_the_site],
        metric,
        note,
    )


def _why_no_columns(study: Study) -> str | None:
    if study.model.fitted is None:
        return "X holds predictions only."
    if len(study.names) > _MOST_SITES:
        return f"There are {len(study.names):,} sites, and the limit is {_MOST_SITES}."
    return why_no_columns(study.X)


def _site_index(study: Study) -> pd.Index:
    index = pd.Index(study.names, name="environment")
    if study.X_new is None:
        return index
    name = "new"
    while name in index.astype(str):
        name = f"new {name}"
    return pd.Index([*index, name], name="environment")


def _reasons(results: list[tuple[Any, ColumnResult]], index: pd.Index) -> pd.DataFrame:
    """Faults come first, and the clear ones before those that may be natural or are shared."""
    records = [
        (site, name, each.moves[site], shift.words, shift.fault is not None, position, shift.fault)
        for position, (name, each) in enumerate(results)
        for site, shift in enumerate(each.shifts)
        if shift is not None
    ]
    shown = ["column", "move", "description", "is_fault"]
    found = pd.DataFrame(records, columns=["site", *shown, "position", "fault"])
    found = found.astype({"site": int, "move": float, "is_fault": bool})
    n_sharing = found.groupby(["position", "fault"])["move"].transform("size").fillna(1)
    found["importance"] = found["move"] / n_sharing
    found["share"] = found["move"] / found.groupby("site")["move"].transform("max")
    found = found[found["is_fault"] | (found["share"] >= _SECONDARY)]
    is_clear = found["fault"].isin(_WRONG_VALUES) | (found["fault"].eq("gaps") & (n_sharing == 1))
    found["tier"] = found["is_fault"].astype(int) + is_clear
    found = found.sort_values(["site", "tier", "importance"], ascending=[True, False, False])
    found = found[(found.groupby("site").cumcount() < _MOST_REASONS) | (found["share"] == 1)]
    return found[shown].set_axis(index[found["site"].to_numpy()])
