"""The calibrator with a free-form monotone map."""

from typing import Any, ClassVar

import numpy as np
from scipy.special import expit

from skunderspec._parameters import AUTO, BOOLEAN, Rule, integer, number
from skunderspec.calibration._base import BaseCalibrator
from skunderspec.calibration._json import Document
from skunderspec.calibration._objectives import OBJECTIVE, OBJECTIVES, RiskObjective
from skunderspec.calibration._scores import (
    CalibrationRows,
    interpolate,
    scores_to_probabilities,
    without_tiny,
)
from skunderspec.calibration._smoothing import sharpened, smoothed_knots, strictly_increasing
from skunderspec.calibration._solver import Solution, solve, with_tie_break
from skunderspec.calibration._sorted_rows import SortedRows


class RobustIsotonicCalibrator(BaseCalibrator):
    r"""Recalibrate a classifier with the monotone map that is best for its worst environment.

    .. math::

        \min_{z \text{ non-decreasing}} \; \max_e \; \frac{1}{n_e} \sum_{i \in e} (z(s_i) - y_i)^2

    Here :math:`s_i` is the model's score, and :math:`e` an environment of :math:`n_e` rows. The
    defaults keep the map from overfitting the worst one, and ``shrinkage=0, smoothing=0,
    min_probability=0`` gives the exact solution. Several classes get a map each, and the outputs
    are renormalised.

    Read more in :doc:`/calibration`.

    Parameters
    ----------
    estimator : classifier, "precomputed" or None, default=None
        A ``FrozenEstimator`` or a :class:`~skunderspec.calibration.ModelAdapter` is used as it
        is. An unfitted classifier is cross-fitted, then refitted on all rows, and a fitted one is
        refused; None means ``LogisticRegression()``. With "precomputed", ``X`` holds scores of
        shape (n_samples,), (n_samples, 1) or (n_samples, n_classes): probabilities if all lie in
        [0, 1], else logits.
    objective : {"brier", "regret", "balanced", "pooled"}, default="brier"
        The worst environment's Brier score; the worst excess over an environment's own isotonic
        fit, which ignores noise that no map removes; the mean over environments; or, as a
        baseline, the mean over rows.
    cv : int, splitter or list of splits, default=None
        How to cross-fit an unfitted classifier. None means up to 5 folds of whole environments,
        or stratified folds where those would leave too little to train on.
    shrinkage : float, default=30
        Each environment is judged as if it also held this many rows of the pooled data, so that
        a small one cannot decide the map by chance.
    smoothing : float in [0, 1] or "auto", default="auto"
        How far to move the steps towards their nearest sigmoid. "auto" goes as far as sampling
        noise explains the distance between the two, and half way at most. With several classes it
        also restores the confidence that smoothing and renormalising take away.
    min_probability : float in [0, 0.5] or "auto", default="auto"
        The maps stay this far from 0 and 1. "auto" is half a row's worth, ``0.5 / (n + 1)``,
        shared among the other classes.
    preserve_ranking : bool, default=False
        Tilt the maps by at most 0.001, and less for rare events, so that they have no plateau,
        inside or outside the range of the calibration scores. With two classes the AUC is then
        the model's.
    tol : float, default=1e-7
        The duality gap at which the solver stops.
    max_iter : int, default=50
        The most rounds of the solver. A gap still open after them draws a ``ConvergenceWarning``.
    n_jobs : int, default=None
        How many folds to fit at once.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, in the model's order.
    estimator_ : classifier or None
        The model that gives the scores; None if they are precomputed.
    environments_ : ndarray of shape (n_environments,)
        The environments' labels, sorted.
    environment_weights_ : ndarray of shape (n_environments,)
        The dual weights, which sum to 1.
    knots_, knot_values_ : list of ndarray
        The maps, for ``numpy.interp``: one for two classes, else one per class.
    score_type_ : {"probability", "logit"}
        What the model's scores are.
    score_range_ : ndarray of shape (2,)
        The lowest and the highest calibration score.
    duality_gap_ : float
        The certificate: before smoothing, the objective is within this of its minimum.
    n_iter_ : int
        The solver's rounds.
    n_features_in_ : int
        The number of columns of ``X``, where it is known.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, where they are known.

    See Also
    --------
    RobustLogisticCalibrator : The same objectives with one or two parameters per map.
    skunderspec.calibration.compare_calibrators : Whether recalibration holds up elsewhere.

    Examples
    --------
    A large environment and a small one, where the same score means a lower and a higher risk:

    >>> import numpy as np
    >>> from skunderspec import RobustIsotonicCalibrator
    >>> rng = np.random.default_rng(0)
    >>> sites = np.repeat(["large", "small"], [9000, 1000])
    >>> scores = rng.uniform(size=10_000)
    >>> y = rng.uniform(size=10_000) < np.where(sites == "large", scores**2, scores**0.5)
    >>> calibrator = RobustIsotonicCalibrator("precomputed").fit(scores, y, groups=sites)
    >>> calibrator.predict_proba([0.5]).round(1)  # pooling would follow the large one, to 0.3
    array([[0.4, 0.6]])
    >>> calibrator.binding_environments_.tolist()
    ['small', 'large']

    References
    ----------
    Wald, Feder, Greenfeld and Shalit, "On Calibration and Out-of-Domain Generalization".
    """

    _rules: ClassVar[dict[str, Rule]] = BaseCalibrator._rules | {
        "objective": OBJECTIVE,
        "shrinkage": number(0),
        "smoothing": AUTO | number(0, 1),
        "min_probability": AUTO | number(0, 0.5),
        "preserve_ranking": BOOLEAN,
        "tol": number(0, strict=True),
        "max_iter": integer(1),
    }

    def __init__(
        self,
        estimator: Any = None,
        *,
        objective: str = "brier",
        cv: Any = None,
        shrinkage: float = 30,
        smoothing: float | str = "auto",
        min_probability: float | str = "auto",
        preserve_ranking: bool = False,
        tol: float = 1e-7,
        max_iter: int = 50,
        n_jobs: int | None = None,
    ) -> None:
        self.estimator = estimator
        self.objective = objective
        self.cv = cv
        self.shrinkage = shrinkage
        self.smoothing = smoothing
        self.min_probability = min_probability
        self.preserve_ranking = preserve_ranking
        self.tol = tol
        self.max_iter = max_iter
        self.n_jobs = n_jobs

    def _fit_map(self, rows: CalibrationRows) -> None:
        objective = RiskObjective(self.objective, rows.masses, rows.sizes, self.shrinkage)
        columns = {k: rows.summary(_sorted_column, k) for k in rows.fittable}
        solution = _solve(rows, self.objective, self.shrinkage, self.tol, self.max_iter)
        self.environment_weights_ = solution.environment_weights
        self.duality_gap_, self.n_iter_ = solution.duality_gap, solution.n_iter

        weights = objective.spread(with_tie_break(solution.environment_weights))
        n_maps = rows.scores.shape[1]
        score_type = rows.score_type if n_maps == 1 else "probability"
        maps = [_unchanged(score_type)] * n_maps
        for (k, column), steps in zip(columns.items(), solution.steps, strict=True):
            maps[k] = smoothed_knots(
                column, steps, score_type, self.smoothing, weights, objective.sizes
            )
        if self.smoothing == "auto" and len(columns) > 2:
            maps = sharpened(
                maps, rows.summary(_inputs_of), rows.events, rows.shares * weights[rows.codes]
            )

        floor = self.min_probability
        if isinstance(floor, str):
            floor = 0.5 / (objective.sizes.sum() + 1) / (len(rows.classes) - 1)
        maps = [(knots, values.clip(floor, 1 - floor)) for knots, values in maps]
        if self.preserve_ranking:
            rates = rows.class_frequencies[-n_maps:]
            maps = [
                strictly_increasing(*pair, rate) for pair, rate in zip(maps, rates, strict=True)
            ]
        self.knots_, self.knot_values_ = map(list, zip(*maps, strict=True))

    def _apply_map(self, scores: np.ndarray) -> np.ndarray:
        columns = _map_inputs(scores, self.score_type_).T
        return np.column_stack(list(map(interpolate, columns, self.knots_, self.knot_values_)))

    def _write_map(self) -> dict[str, Any]:
        maps = [
            {"knots": knots.tolist(), "values": values.tolist()}
            for knots, values in zip(self.knots_, self.knot_values_, strict=True)
        ]
        return {"method": "isotonic", "objective": self.objective, "maps": maps}

    def _read_map(self, document: Document) -> None:
        self.objective = document.choice("objective", *OBJECTIVES)
        self.knots_, self.knot_values_ = [], []
        for entry in document.maps():
            knots = entry.numbers("knots")
            values = entry.numbers("values", len(knots))
            if (knots[1:] <= knots[:-1]).any():
                entry.reject("knots", "strictly increasing")
            if (np.diff(np.r_[0, values, 1]) < 0).any():
                entry.reject("values", "non-decreasing and between 0 and 1")
            self.knots_.append(knots)
            self.knot_values_.append(values)


def _map_inputs(scores: np.ndarray, score_type: str) -> np.ndarray:
    """One class's logit means nothing without the others', so several go through softmax."""
    if scores.shape[1] > 1 and score_type == "logit":
        return scores_to_probabilities(scores, "logit")
    return scores


def _inputs_of(rows: CalibrationRows) -> np.ndarray:
    scores = _map_inputs(rows.scores, rows.score_type)
    return without_tiny(scores)


def _sorted_column(rows: CalibrationRows, k: int) -> SortedRows:
    if rows.whole:
        return rows.whole.summary(_sorted_column, k).keep(np.asarray(rows.kept))
    scores = rows.summary(_inputs_of)[:, k]
    return SortedRows.sort(scores, rows.events[:, k], rows.codes, rows.shares)


def _solve(
    rows: CalibrationRows, name: str, shrinkage: float, tol: float, max_iter: int
) -> Solution:
    objective, offsets, start = (
        RiskObjective(name, rows.masses, rows.sizes, shrinkage),
        0 * rows.sizes,
        None,
    )
    if name == "regret":
        offsets += sum(rows.by_environment(_lowest_risks, k) for k in rows.fittable)
    if rows.whole and objective.is_worst_case:
        whole = rows.whole.summary(_solve, name, shrinkage, tol, max_iter)
        start = with_tie_break(whole.environment_weights)[rows.kept]
        start /= start.sum()
    columns = [rows.summary(_sorted_column, k) for k in rows.fittable]
    return solve(columns, objective, offsets, tol=tol, max_iter=max_iter, start=start)


def _lowest_risks(rows: CalibrationRows, k: int) -> np.ndarray:
    return rows.summary(_sorted_column, k).lowest_risks()


def _unchanged(score_type: str) -> tuple[np.ndarray, np.ndarray]:
    """The map of a class that the calibration rows say nothing about."""
    logits = np.linspace(-12, 12, 241)
    return (expit(logits) if score_type == "probability" else logits), expit(logits)
