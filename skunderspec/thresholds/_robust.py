"""A threshold that reaches a target at a new site, from scores alone."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from skunderspec._parameters import check_parameter, number, one_of
from skunderspec._saving import Saved
from skunderspec._validation import Environments, check_groups, quote
from skunderspec._warn import warn
from skunderspec.calibration import _copies, _score_types, _scores, _sources
from skunderspec.calibration._scores import CalibrationRows
from skunderspec.exceptions import EnvironmentWarning
from skunderspec.thresholds import _sites
from skunderspec.thresholds._one_site import Rows
from skunderspec.thresholds._positive import binary_labels, of_class, position_of
from skunderspec.thresholds._scale import Scale
from skunderspec.thresholds._sites import Goal

RULES = {
    "metric": one_of("sensitivity", "specificity", "ppv", "npv"),
    "target": number(0, 1, strict=True),
    "confidence": number(0, 1, strict=True),
}
MEASURES = ["sensitivity", "specificity", "ppv", "npv", "flagged"]


@dataclass(frozen=True, eq=False, repr=False)
class RobustThreshold(Saved):
    """What :func:`robust_threshold` returns. It prints as the promise and its price.

    Attributes
    ----------
    threshold : float
        A row is positive if its score is at least this.
    promise : str
        What is reached, where, and with what confidence.
    n_environments : int
        The number of sites that the promise rests on, or 0 without ``groups``. A site with fewer
        than two positive cases says nothing about sensitivity, and likewise for specificity.
    table : DataFrame
        A row for each known site: ``n_samples``, ``n_events``, the site's ``own_threshold`` for
        the target, and the measures at ``threshold``: ``sensitivity``, ``specificity``, ``ppv``,
        ``npv`` and the share of rows ``flagged``. Given a new site's scores, each known site is
        measured at the threshold that its own scores would have given.
    """

    threshold: float
    promise: str
    n_environments: int
    table: pd.DataFrame

    @property
    def summary(self) -> pd.DataFrame:
        """The price: each measure's lowest, median and highest value over the known sites."""
        spread = self.table[MEASURES].quantile([0, 0.5, 1]).T
        return spread.set_axis(["lowest", "median", "highest"], axis=1)

    def __repr__(self) -> str:
        price = self.summary if self.n_environments else self.table[MEASURES].iloc[0]
        shown = price.to_string(float_format="{:.3f}".format)
        where = "At the known sites" if self.n_environments else "On the known rows"
        return f"A threshold of {self.threshold:.4g} gives {self.promise}.\n{where}:\n{shown}"


def robust_threshold(
    y_true: ArrayLike,
    y_score: ArrayLike,
    *,
    groups: ArrayLike | None = None,
    y_score_new: ArrayLike | None = None,
    metric: str = "sensitivity",
    target: float = 0.9,
    confidence: float = 0.9,
    sample_weight: ArrayLike | None = None,
    clusters: ArrayLike | None = None,
    clusters_new: ArrayLike | None = None,
    pos_label: Any = None,
) -> RobustThreshold:
    """Find the threshold that reaches a target at a new site, with a stated confidence.

    This is :class:`~skunderspec.RobustThresholdClassifier` without a model. Read more in
    :doc:`/thresholds`.

    Parameters
    ----------
    y_true : array-like of shape (n_samples,)
        Labels of two classes.
    y_score : array-like of shape (n_samples,) or (n_samples, 2)
        Probabilities or other scores, from a model that was not trained on these sites. A single
        column is that of the positive class.
    groups : array-like of shape (n_samples,), default=None
        The site of each row. Without it, the promise is for new rows of the same site.
    y_score_new : array-like like y_score, default=None
        The scores of the new site's rows. The threshold is then for that site alone.
    metric : {"sensitivity", "specificity", "ppv", "npv"}, default="sensitivity"
        The measure that must reach the target.
    target : float, default=0.9
        The least value that it may have.
    confidence : float, default=0.9
        The chance that it does. It takes ``confidence / (1 - confidence)`` sites.
    sample_weight : array-like of shape (n_samples,), default=None
        How much each row matters within its site. The weights' scale changes nothing.
    clusters : array-like of shape (n_samples,), default=None
        Rows that are not independent, such as a patient's, count once.
    clusters_new : array-like, default=None
        The same for the rows of ``y_score_new``.
    pos_label : label, default=None
        The positive class. By default the later in sorted order.

    Returns
    -------
    result : RobustThreshold
        The threshold, and what it costs in the other measures.

    Examples
    --------
    >>> import numpy as np
    >>> from skunderspec.thresholds import robust_threshold
    >>> rng = np.random.default_rng(0)
    >>> sites, y = np.arange(9000) % 9, rng.random(9000) < 0.3
    >>> scores = rng.normal(2 * y + sites / 10)
    >>> robust_threshold(y, scores, groups=sites)
    A threshold of 0.6581 gives 90% sensitivity with 90% confidence at a new site.
    At the known sites:
                 lowest  median  highest
    sensitivity   0.906   0.959    0.986
    specificity   0.447   0.579    0.758
    ppv           0.434   0.507    0.616
    npv           0.952   0.971    0.989
    flagged       0.432   0.583    0.679
    """
    goal = Goal(metric, target, confidence)
    for name, value in goal._asdict().items():
        check_parameter(name, value, RULES[name])
    if groups is None and y_score_new is not None:
        raise ValueError(
            "Unlabeled rows of a new site were given, but no groups, so nothing shows how much "
            "sites differ. Pass groups=sites. For new rows of the same site, pass neither."
        )
    _scores.check_scores(y_score, name="y_score")
    labels, pos_label = binary_labels(y_true, y_score, pos_label)
    known = _read_known(labels, y_score, groups, sample_weight, clusters)
    positive = position_of(pos_label, known.classes)
    scores = of_class(known.scores, positive, known.score_type)
    new = np.empty(0) if y_score_new is None else _read_new(y_score_new, known, positive)

    scale = Scale(np.r_[scores, new], known.score_type == "probability", goal.is_mirrored)
    events = (known.labels == positive) != goal.is_mirrored
    pooled, sites = _by_site(known, scale.forward(scores), events)
    own = _sites.own_thresholds(sites, pooled, goal)
    if groups is None:
        where, cut = "for new rows of the same site", _sites.for_same_site(pooled, goal)
        cuts = np.full(1, cut)
    elif y_score_new is None:
        where, cut = "at a new site", _sites.for_any_site(own, goal)
        cuts = np.full(len(sites), cut)
    else:
        where, unlabeled = "at this new site", _unlabeled(scale.forward(new), clusters_new)
        cut, cuts = _sites.for_this_site(own, sites, pooled, unlabeled, goal)

    table = pd.DataFrame(
        [_measure(site, at, goal.is_mirrored) for site, at in zip(sites, cuts, strict=True)],
        index=pd.Index(["all"] if groups is None else known.environments, name="environment"),
    )
    table.insert(2, "own_threshold", [scale.back(value) for value in own])
    if cut <= scale.forward(new if len(new) else scores).min():
        _warn_of_one_answer(goal)
    if groups is not None and np.isnan(own).any():
        warn(
            f"Environment {quote(known.environments[np.isnan(own)])} has too few {goal.cases} to "
            f"show its {metric}, so the promise rests on the others.",
            EnvironmentWarning,
        )
    n_environments = 0 if groups is None else int(np.count_nonzero(~np.isnan(own)))
    return RobustThreshold(np.float64(scale.back(cut)), f"{goal} {where}", n_environments, table)


def _read_known(
    y_true: Any, y_score: Any, groups: Any, sample_weight: Any, clusters: Any
) -> CalibrationRows:
    labels, weights = _sources.check_targets(y_true, sample_weight)
    one = Environments(np.array([0]), np.zeros(len(labels), dtype=np.intp))
    environments = one if groups is None else check_groups(groups, weights)
    _, rows = _sources.frozen_rows("precomputed", y_score, labels, weights, environments)
    rows = replace(rows, units=_copies.units_of_rows(None, clusters, labels)).take(weights > 0)
    if not rows.has_class.all():
        raise ValueError(
            "The labels hold only one class among the rows of positive weight. A threshold needs "
            "rows of both classes."
        )
    _copies.refuse_counts(rows.scores, rows.labels, rows.codes, rows.weights)
    outcomes = 2 * rows.codes + rows.labels
    return replace(rows, units=_copies.join_repeats(rows.units, rows.scores[:, -1], outcomes))


def _read_new(y_score_new: Any, known: CalibrationRows, positive: int) -> np.ndarray:
    checked = _scores.check_scores(y_score_new, known.classes, "y_score_new")
    share = _score_types.share_from_0_to_1(known.scores)
    _score_types.check_units(checked, known.score_type, share)
    reduced = _scores.reduce_columns(checked, known.score_type, 2)
    return of_class(reduced, positive, known.score_type)


def _by_site(
    known: CalibrationRows, scores: np.ndarray, events: np.ndarray
) -> tuple[Rows, list[Rows]]:
    """All the rows, and those of each site."""
    weights = known.shares * known.sizes[known.codes]  # a site weighs as much as its evidence
    order = np.argsort(-scores, kind="stable")
    pooled = Rows(scores, events.astype(float), weights, known.units).take(order)
    ends = np.cumsum(np.bincount(known.codes))[:-1]
    by_site = np.split(np.argsort(known.codes[order], kind="stable"), ends)
    return pooled, [pooled.take(positions) for positions in by_site]


def _unlabeled(scores: np.ndarray, clusters: Any) -> Rows:
    unknown, weights = np.full(len(scores), np.nan), np.ones(len(scores))
    units = _copies.units_of_rows(None, clusters, unknown)
    return Rows(scores, unknown, weights, units).take(np.argsort(-scores))


def _measure(site: Rows, cut: float, mirrored: bool) -> dict[str, float]:
    events, flagged = (site.events > 0) != mirrored, (site.scores >= cut) != mirrored
    tn, fp, fn, tp = np.bincount(2 * events + flagged, site.weights, minlength=4)
    with np.errstate(invalid="ignore"):
        shares = tp / (tp + fn), tn / (tn + fp), tp / (tp + fp), tn / (tn + fn)
    values = *shares, (tp + fp) / site.weights.sum()
    counts = {"n_samples": len(events), "n_events": events.sum()}
    return counts | dict(zip(MEASURES, values, strict=True))


def _warn_of_one_answer(goal: Goal) -> None:
    warn(
        f"The threshold for {goal} calls every given row "
        f"{'negative' if goal.is_mirrored else 'positive'}, so it decides nothing. "
        + (
            "Lower the target or the confidence, or add rows."
            if goal.is_recall
            else "Raise the target."
        )
    )
