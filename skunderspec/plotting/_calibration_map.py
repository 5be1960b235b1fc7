"""The map from a model's scores to calibrated probabilities."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit
from sklearn.utils import assert_all_finite
from sklearn.utils.validation import check_is_fitted

from skunderspec._parameters import check_parameter, one_of
from skunderspec._score_columns import are_probabilities, read_scores
from skunderspec.plotting import _canvas

_N_POINTS = 1000
_MAX_IN_LEGEND = 20


class CalibrationMapDisplay:
    """What a fitted calibrator does to the model's scores.

    With several classes, each curve is the output for one class when the others share the
    remaining probability equally.

    Parameters
    ----------
    scores : ndarray of shape (n_points, n_curves)
        The scores of each curve, increasing.
    probabilities : ndarray of shape (n_points, n_curves)
        What they are mapped to.
    names : sequence of str
        The name of each curve.
    score_type : {"probability", "logit"}, default="probability"
        What the scores are.

    Attributes
    ----------
    ax_ : Axes
        Where it is drawn.
    figure_ : Figure
        The figure that holds it.

    Examples
    --------
    >>> import numpy as np
    >>> from skunderspec import RobustIsotonicCalibrator
    >>> from skunderspec.plotting import CalibrationMapDisplay
    >>> rng = np.random.default_rng(0)
    >>> score, groups = rng.uniform(size=600), np.repeat(["A", "B"], 300)
    >>> y = rng.uniform(size=600) < score**2
    >>> calibrator = RobustIsotonicCalibrator("precomputed").fit(score, y, groups=groups)
    >>> display = CalibrationMapDisplay.from_estimator(calibrator)
    >>> np.interp([0.3, 0.7], display.scores[:, 0], display.probabilities[:, 0]).round(1)
    array([0.1, 0.5])
    """

    def __init__(
        self,
        scores: np.ndarray,
        probabilities: np.ndarray,
        *,
        names: Sequence[str],
        score_type: str = "probability",
    ) -> None:
        self.scores = scores
        self.probabilities = probabilities
        self.names = names
        self.score_type = score_type

    @classmethod
    def from_estimator(cls, calibrator: Any, *, name: str | None = None, ax: Any = None) -> Self:
        """Plot a calibrator's map, over the range of the scores that it was fitted on.

        Parameters
        ----------
        calibrator : calibrator
            Any fitted calibrator of :mod:`skunderspec.calibration`.
        name : str, default=None
            For the legend. By default the calibrator's type, or the classes if there are several.
        ax : Axes, default=None
            Where to draw; maps drawn on the same axes share a legend. By default a new figure.

        Returns
        -------
        CalibrationMapDisplay
        """
        calibrate = _canvas.require(calibrator, "calibrate", "a calibrator from skunderspec")
        check_is_fitted(calibrator)
        classes, score_type = calibrator.classes_, calibrator.score_type_
        if len(classes) == 2:
            low, high = calibrator.score_range_
            grid = np.linspace(low, high, _N_POINTS)[:, None]
            names = [name or type(calibrator).__name__]
            display = cls(grid, calibrate(grid[:, 0])[:, 1:], names=names, score_type=score_type)
            return display.plot(ax=ax)
        grid = np.linspace(1e-3, 1 - 1e-3, _N_POINTS)[:, None]
        curves = []
        for position, is_class in enumerate(np.eye(len(classes), dtype=bool)):
            rows = np.where(is_class, grid, (1 - grid) / (len(classes) - 1))
            curves.append(calibrate(np.log(rows) if score_type == "logit" else rows)[:, position])
        names = _class_names(name, _canvas.as_text(classes))
        return cls(np.tile(grid, len(classes)), np.column_stack(curves), names=names).plot(ax=ax)

    @classmethod
    def from_predictions(
        cls, scores: ArrayLike, y_prob: ArrayLike, *, name: str = "calibrated", ax: Any = None
    ) -> Self:
        """Plot any calibrator's outputs against its inputs, for one class.

        Parameters
        ----------
        scores : array-like of shape (n_samples,) or (n_samples, 2)
            The model's scores, taken as logits if any lies outside [0, 1].
        y_prob : array-like of shape (n_samples,) or (n_samples, 2)
            The calibrated probabilities of the same rows.
        name : str, default="calibrated"
            For the legend.
        ax : Axes, default=None
            Where to draw. By default a new figure.

        Returns
        -------
        CalibrationMapDisplay
        """
        before, after = _one_column(scores, "scores"), _one_column(y_prob, "y_prob")
        if len(before) != len(after):
            raise ValueError(
                f"scores has {len(before)} rows and y_prob has {len(after)}. Pass the same rows."
            )
        order = np.argsort(before[:, 0])
        score_type = "probability" if are_probabilities(before) else "logit"
        return cls(before[order], after[order], names=[name], score_type=score_type).plot(ax=ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw the map.

        Parameters
        ----------
        ax : Axes, default=None
            Where to draw. By default a new figure.

        Returns
        -------
        CalibrationMapDisplay
            This display.
        """
        check_parameter("score_type", self.score_type, one_of("probability", "logit"))
        ax = _canvas.single_axes(ax, (4.8, 4.6))
        are_logits = self.score_type == "logit"
        if not any(line.get_label() == "unchanged" for line in ax.lines):
            x = np.linspace(*((self.scores.min(), self.scores.max()) if are_logits else (0, 1)))
            ax.plot(x, expit(x) if are_logits else x, label="unchanged", **_canvas.GUIDE_LINE)
        for x, y, name in zip(self.scores.T, self.probabilities.T, self.names, strict=True):
            ax.plot(x, y, label=name, marker="o" if x[0] == x[-1] else "")
        if len(ax.lines) <= _MAX_IN_LEGEND + 1:
            entries = [(line, line.get_label()) for line in ax.lines]
            _canvas.add_legend(ax, entries, loc="upper left", ncols=1 + len(entries) // 12)
        ax.set_xlabel("Model's score" if are_logits else "Model's probability")
        ax.set(ylabel="Calibrated probability", ylim=(-0.02, 1.02))
        _canvas.open_frame(ax)
        self.ax_, self.figure_ = ax, ax.figure
        return self


def _class_names(prefix: str | None, classes: list[str]) -> list[str]:
    return [f"{prefix}: {label}" for label in classes] if prefix else classes


def _one_column(values: ArrayLike, name: str) -> np.ndarray:
    array = read_scores(values, name=name)
    assert_all_finite(array, input_name=name)
    columns = array.reshape(len(array), -1)
    if columns.shape[1] > 2:
        raise ValueError(
            f"{name} has {columns.shape[1]} columns. Pass the column of one class, or use "
            "from_estimator."
        )
    return columns[:, -1:]
