"""The calibrator with a sigmoid, a temperature or an intercept as its map."""

from typing import Any, ClassVar

import numpy as np
from scipy.special import expit

from skunderspec._parameters import Rule, integer, number, one_of
from skunderspec.calibration._base import BaseCalibrator
from skunderspec.calibration._json import Document
from skunderspec.calibration._objectives import OBJECTIVE, OBJECTIVES, RiskObjective
from skunderspec.calibration._scaling import FAMILIES, Temperature, fit_family
from skunderspec.calibration._scores import CalibrationRows, centred_logits, one_vs_rest_logits

# The sigmoid of this is the last that float64 tells from 1 with room to renormalise.
_LARGEST_LOGIT = 35


class RobustLogisticCalibrator(BaseCalibrator):
    r"""Recalibrate a classifier across environments by a sigmoid, a temperature or an intercept.

    .. math::

        \min_{a \ge 0,\, b} \; \operatorname{mean}_e \;
        \frac{1}{n_e} \sum_{i \in e} (\sigma(a s_i + b) - y_i)^2

    Here :math:`s_i` is the model's logit, and :math:`e` an environment of :math:`n_e` rows. A
    temperature has :math:`b = 0`, and an intercept :math:`a = 1`. With so few parameters it needs
    fewer rows than :class:`RobustIsotonicCalibrator`, and its outputs are never exactly 0 or 1.

    Read more in :doc:`/calibration`.

    Parameters
    ----------
    estimator : classifier, "precomputed" or None, default=None
        The source of the scores, as for :class:`RobustIsotonicCalibrator`.
    method : {"sigmoid", "temperature", "intercept"}, default="sigmoid"
        "sigmoid" fits a non-negative slope and an intercept to the logit of each class against
        the rest. "temperature" divides all logits by one number, and never changes the predicted
        class. "intercept" is a sigmoid of slope 1, fitted by the log loss in place of the Brier
        score: with one environment and two classes, the risks then add up to the events.
    objective : {"balanced", "brier", "regret", "pooled"}, default="balanced"
        The mean of the environments' Brier scores; the worst of them; the worst excess over
        what the same method reaches on an environment alone; or the mean over rows.
    cv : int, splitter or list of splits, default=None
        How to cross-fit an unfitted classifier, as for :class:`RobustIsotonicCalibrator`.
    shrinkage : float, default=30
        Each environment is judged as if it also held this many rows of the pooled data.
    max_iter : int, default=500
        The most iterations of the optimiser. Reaching it draws a ``ConvergenceWarning``.
    n_jobs : int, default=None
        How many folds to fit at once.

    Attributes
    ----------
    slopes_, intercepts_ : ndarray of shape (1,) for two classes, else (n_classes,)
        The sigmoids, with ``method="sigmoid"`` or ``"intercept"``.
    temperature_ : float
        The divisor of the logits, with ``method="temperature"``.
    environments_ : ndarray of shape (n_environments,)
        The environments' labels, sorted.
    environment_weights_ : ndarray of shape (n_environments,)
        The Lagrange multipliers of the environments, which sum to 1.
    n_iter_ : int
        The optimiser's iterations.
    classes_, estimator_, score_type_, score_range_, n_features_in_, feature_names_in_ : object
        As for :class:`RobustIsotonicCalibrator`.

    Examples
    --------
    A model whose logits are twice as large as they should be:

    >>> import numpy as np
    >>> from skunderspec import RobustLogisticCalibrator
    >>> rng = np.random.default_rng(0)
    >>> logits, sites = rng.normal(scale=3, size=20_000), rng.integers(4, size=20_000)
    >>> y = rng.logistic(size=20_000) < logits / 2
    >>> calibrator = RobustLogisticCalibrator("precomputed", method="temperature")
    >>> round(calibrator.fit(logits, y, groups=sites).temperature_, 1)
    2.0

    References
    ----------
    Wald, Feder, Greenfeld and Shalit, "On Calibration and Out-of-Domain Generalization".

    Platt, "Probabilistic Outputs for Support Vector Machines and Comparisons to Regularized
    Likelihood Methods".

    Guo, Pleiss, Sun and Weinberger, "On Calibration of Modern Neural Networks".
    """

    _rules: ClassVar[dict[str, Rule]] = BaseCalibrator._rules | {
        "method": one_of(*FAMILIES),
        "objective": OBJECTIVE,
        "shrinkage": number(0),
        "max_iter": integer(1),
    }

    def __init__(
        self,
        estimator: Any = None,
        *,
        method: str = "sigmoid",
        objective: str = "balanced",
        cv: Any = None,
        shrinkage: float = 30,
        max_iter: int = 500,
        n_jobs: int | None = None,
    ) -> None:
        self.estimator = estimator
        self.method = method
        self.objective = objective
        self.cv = cv
        self.shrinkage = shrinkage
        self.max_iter = max_iter
        self.n_jobs = n_jobs

    @property
    def _needs_log_odds(self) -> bool:
        return self.method != "sigmoid"

    def _fit_map(self, rows: CalibrationRows) -> None:
        objective = RiskObjective(self.objective, rows.masses, rows.sizes, self.shrinkage)
        family, parameters, self.environment_weights_, self.n_iter_ = fit_family(
            self.method, rows, objective, self.max_iter
        )
        if isinstance(family, Temperature):
            self.temperature_ = family.temperature(parameters)
        else:
            self.slopes_, self.intercepts_ = family.slopes_and_intercepts(parameters)

    def _apply_map(self, scores: np.ndarray) -> np.ndarray:
        if hasattr(self, "slopes_"):
            logits = self.slopes_ * one_vs_rest_logits(scores, self.score_type_) + self.intercepts_
            return expit(logits.clip(-_LARGEST_LOGIT, _LARGEST_LOGIT))
        logits = centred_logits(scores, self.score_type_) / self.temperature_
        link = expit if scores.shape[1] == 1 else np.exp
        return link(logits.clip(-_LARGEST_LOGIT, _LARGEST_LOGIT))

    def _write_map(self) -> dict[str, Any]:
        if hasattr(self, "slopes_"):
            maps = [
                {"slope": slope, "intercept": intercept}
                for slope, intercept in zip(self.slopes_, self.intercepts_, strict=True)
            ]
            return {"method": "sigmoid", "objective": self.objective, "maps": maps}
        temperature = self.temperature_
        return {"method": "temperature", "objective": self.objective, "temperature": temperature}

    def _read_map(self, document: Document) -> None:
        self.method = document.get("method")
        self.objective = document.choice("objective", *OBJECTIVES)
        if self.method == "sigmoid":
            self.slopes_ = np.array([entry.number("slope", 0) for entry in document.maps()])
            self.intercepts_ = np.array([entry.number("intercept") for entry in document.maps()])
        else:
            self.temperature_ = document.number("temperature")
            if self.temperature_ <= 0:
                document.reject("temperature", "above 0")
