"""The calibrator whose map is the user's own estimator."""

from typing import Any, ClassVar, NoReturn

import numpy as np
from sklearn.base import ClassifierMixin, clone
from sklearn.utils.validation import has_fit_parameter

from skunderspec._evidence import evidence_weights
from skunderspec._parameters import Rule
from skunderspec.calibration._base import BaseCalibrator
from skunderspec.calibration._json import Document
from skunderspec.calibration._scores import CalibrationRows, check_scores


def is_method(value: Any) -> bool:
    predicts = hasattr(value, "predict_proba") or hasattr(value, "predict")
    return predicts and hasattr(value, "fit") and not isinstance(value, type)


class CustomCalibrator(BaseCalibrator):
    r"""Recalibrate a classifier with any estimator that is fitted to its scores.

    .. math::

        p(y \mid x) = g(s(x))

    Here :math:`s` gives the model's scores, and :math:`g` is ``method``, fitted to them.

    :func:`compare_calibrators` returns one when it chooses such a candidate. It can be pickled,
    but not written as JSON.

    Parameters
    ----------
    estimator : classifier, "precomputed" or None, default=None
        The source of the scores, as for :class:`RobustIsotonicCalibrator`.
    method : estimator
        A classifier with ``predict_proba``, or for two classes a regressor of the probability,
        such as ``IsotonicRegression``. A copy is fitted to the scores, which have one column for
        two classes, and to the labels as column numbers. It gets ``groups`` if its ``fit`` takes
        them, and must take ``sample_weight`` if the rows' weights differ.
    cv : int, splitter or list of splits, default=None
        How to cross-fit an unfitted classifier, as for :class:`RobustIsotonicCalibrator`.
    n_jobs : int, default=None
        How many folds to fit at once.

    Attributes
    ----------
    method_ : estimator
        The fitted copy.

    Examples
    --------
    >>> from sklearn.isotonic import IsotonicRegression
    >>> from skunderspec.calibration import CustomCalibrator
    >>> scores, y = [0.2] * 20 + [0.6] * 20, [0] * 15 + [1] * 20 + [0] * 5
    >>> calibrator = CustomCalibrator("precomputed", method=IsotonicRegression())
    >>> calibrator.fit(scores, y, groups=["a", "b"] * 20).predict_proba([0.6])
    array([[0.25, 0.75]])

    References
    ----------
    Zadrozny and Elkan, "Transforming Classifier Scores into Accurate Multiclass Probability
    Estimates".
    """

    _rules: ClassVar[dict[str, Rule]] = BaseCalibrator._rules | {
        "method": Rule("an estimator with predict_proba or predict", is_method)
    }

    def __init__(
        self, estimator: Any = None, *, method: Any, cv: Any = None, n_jobs: int | None = None
    ) -> None:
        self.estimator = estimator
        self.method = method
        self.cv = cv
        self.n_jobs = n_jobs

    def _fit_map(self, rows: CalibrationRows) -> None:
        method, name = clone(self.method, safe=False), type(self.method).__name__
        gives_labels = isinstance(method, ClassifierMixin)
        if not hasattr(method, "predict_proba") and (gives_labels or len(rows.classes) > 2):
            raise ValueError(
                f"{name} has no predict_proba, so it cannot give the probabilities of "
                f"{len(rows.classes)} classes. Pass a classifier that has."
            )
        arguments = (
            {"groups": rows.environments[rows.codes]} if has_fit_parameter(method, "groups") else {}
        )
        if has_fit_parameter(method, "sample_weight"):
            weights = evidence_weights(rows.weights, rows.units)
            arguments |= {} if np.allclose(weights, 1) else {"sample_weight": weights}
        elif np.ptp(rows.weights):
            raise ValueError(
                f"The rows have different weights, but {name}.fit takes no sample_weight. Pass a "
                "method that does, or no weights."
            )
        method.fit(rows.scores, rows.labels, **arguments)
        self.method_ = method
        self.environment_weights_ = rows.masses / rows.masses.sum()

    def _apply_map(self, scores: np.ndarray) -> np.ndarray:
        name = f"the output of {type(self.method_).__name__}"
        if not hasattr(self.method_, "predict_proba"):
            # By default IsotonicRegression gives NaN beyond the scores that it was fitted on.
            predicted = self.method_.predict(scores.clip(*self.score_range_))
            return check_scores(predicted, name=name).clip(0, 1)
        predicted = check_scores(self.method_.predict_proba(scores), name=name)
        columns = getattr(self.method_, "classes_", range(-predicted.shape[1], 0))
        mapped = np.zeros((len(scores), len(self.classes_)))
        mapped[:, columns] = predicted.clip(0, 1)
        return mapped[:, -scores.shape[1] :]

    def _write_map(self) -> NoReturn:
        raise ValueError(
            f"JSON cannot hold a map of type {type(self.method_).__name__}. Save the calibrator "
            "with joblib."
        )

    def _read_map(self, document: Document) -> None:
        """No document names this class, so reading stops before it gets here."""
