"""Each site's gap to the other sites, split into case mix and a changed relation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from skunderspec.inspection._study import Study
from skunderspec.metrics._implied import expected_ratios, implied_auc
from skunderspec.metrics._measures import IF_CALIBRATED, ratios
from skunderspec.metrics._numeric import NumericMeasures, NumericPredictions
from skunderspec.metrics._predictions import Predictions
from skunderspec.metrics._scores import AreaUnderCurve

GAP_COLUMNS = ["value", "others", "gap", "case_mix", "relation"]
_MOST_BINS, _ROWS_PER_BIN = 20, 100


class _Measure(NamedTuple):
    """Functions of the rows' weights, and ``implied`` also of the predictions."""

    measured: Callable[[np.ndarray], float]
    implied: Callable[[np.ndarray, np.ndarray], float]  # if the predictions were calibrated


def split_gaps(
    study: Study, metric: str, threshold: float | None, ignored: Sequence[int]
) -> np.ndarray:
    """A row of ``GAP_COLUMNS`` for each site, and then one for the new site if there is one.

    The ``ignored`` sites are not among any site's others.
    """
    measured, implied = _measure(study, metric, threshold)
    p, table = study.y_prob, []
    scores = _scores(p)
    order = np.argsort(scores)
    compared = np.where(np.isin(study.sites, ignored), 0, study.weights)

    def expected(site_p: np.ndarray, site_weights: np.ndarray, others: np.ndarray) -> float:
        """What the site's predictions imply, corrected by the others' rows that are like them."""
        alike = _reweighted(scores, order, others, _scores(site_p), site_weights)
        correction = measured(alike) - implied(p, alike)
        return implied(site_p, site_weights) + np.nan_to_num(correction)

    for site, rows in enumerate(study.rows_by_site):
        is_here = study.sites == site
        value, others = measured(study.weights * is_here), compared * ~is_here
        if not others.any():  # the only site, beside a new one
            table.append([value, *[np.nan] * 4])
            continue
        usual = measured(others)
        case_mix = expected(p[rows], study.weights[rows], others) - usual
        table.append([value, usual, value - usual, case_mix, value - usual - case_mix])
    if (new := study.y_prob_new) is not None:
        usual = measured(compared)
        case_mix = expected(new, np.ones(len(new)), compared) - usual
        table.append([np.nan, usual, np.nan, case_mix, np.nan])
    return np.array(table)


def _measure(study: Study, metric: str, threshold: float | None) -> _Measure:
    if study.is_numeric:
        numeric = NumericMeasures(NumericPredictions(study.y_true, study.y_prob, study.weights))
        # Numbers imply no error of their own, so the other sites' rows tell all of it.
        return _Measure(lambda weights: numeric(weights[None])[metric].item(), lambda *_: 0.0)
    predictions = Predictions(study.y_true, study.y_prob, study.weights)
    if metric == "auc":
        area = AreaUnderCurve(predictions)
        return _Measure(
            lambda weights: area(weights[None]).item(),
            lambda p, weights: implied_auc(p, weights).value,
        )
    measured = ratios(predictions, threshold)[metric].value
    if metric in IF_CALIBRATED:
        return _Measure(measured, lambda *_: IF_CALIBRATED[metric])
    return _Measure(
        measured, lambda p, weights: expected_ratios(p, threshold)[metric].value(weights)
    )


def _scores(p: np.ndarray) -> np.ndarray:
    return p if p.ndim == 1 else p.max(axis=1)


def _reweighted(
    scores: np.ndarray,
    order: np.ndarray,
    weights: np.ndarray,
    site_scores: np.ndarray,
    site_weights: np.ndarray,
) -> np.ndarray:
    """New weights, under which each range of scores has the share that it has at the site.

    The ranges hold equal shares of the old weights, so no row gains more than their number.
    """
    order = order[weights[order] > 0]
    n_bins = np.clip(len(order) // _ROWS_PER_BIN, 1, _MOST_BINS)
    shares = np.cumsum(weights[order]) / weights.sum()
    edges = np.unique(scores[order[np.searchsorted(shares, np.arange(1, n_bins) / n_bins)]])
    edges = edges[edges < scores[order[-1]]]
    bins = np.searchsorted(edges, scores)
    wanted = np.bincount(np.searchsorted(edges, site_scores), site_weights, len(edges) + 1)
    return weights * (wanted / np.bincount(bins, weights))[bins]
