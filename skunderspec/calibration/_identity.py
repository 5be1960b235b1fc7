"""The calibrator that leaves the model alone."""

from typing import Any

import numpy as np

from skunderspec.calibration._base import BaseCalibrator
from skunderspec.calibration._json import Document
from skunderspec.calibration._scores import CalibrationRows, scores_to_probabilities


class IdentityCalibrator(BaseCalibrator):
    r"""Give the model's own probabilities, through the interface of a calibrator.

    .. math::

        z(s) = s

    :func:`compare_calibrators` returns one when the answer is to leave the model alone, so that
    the code that ships its choice needs no special case. Logits go through a sigmoid or softmax.

    Parameters
    ----------
    estimator : classifier, "precomputed" or None, default=None
        The source of the scores, as for :class:`RobustIsotonicCalibrator`.
    cv : int, splitter or list of splits, default=None
        How to cross-fit an unfitted classifier. It affects ``score_range_`` only.
    n_jobs : int, default=None
        How many folds to fit at once.

    Examples
    --------
    >>> from skunderspec.calibration import IdentityCalibrator
    >>> scores, y, sites = [0.2, 0.7] * 10, [0, 1] * 10, ["a"] * 10 + ["b"] * 10
    >>> IdentityCalibrator("precomputed").fit(scores, y, groups=sites).predict_proba([0.25])
    array([[0.75, 0.25]])
    """

    def __init__(self, estimator: Any = None, *, cv: Any = None, n_jobs: int | None = None) -> None:
        self.estimator = estimator
        self.cv = cv
        self.n_jobs = n_jobs

    @property
    def _needs_log_odds(self) -> bool:
        return True

    def _fit_map(self, rows: CalibrationRows) -> None:
        self.environment_weights_ = np.full(len(rows.environments), 1 / len(rows.environments))

    def _apply_map(self, scores: np.ndarray) -> np.ndarray:
        return scores_to_probabilities(scores, self.score_type_)

    def _write_map(self) -> dict[str, Any]:
        return {"method": "identity"}

    def _read_map(self, document: Document) -> None:
        """The document holds nothing more."""
