"""Accuracy against calibration error, for the candidates of a search."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from skunderspec._parameters import check_parameter, one_of
from skunderspec.model_selection import CalibrationRefit
from skunderspec.model_selection._refit import accuracies_and_errors
from skunderspec.plotting import _canvas


class AccuracyCalibrationDisplay:
    """The trade-off between accuracy in the known environments and calibration across them.

    Candidates at the top right are accurate through features that vary between environments.
    Those on the left have the better chance in a new one.

    Parameters
    ----------
    accuracies : array-like of shape (n_candidates,)
        The accuracy of each candidate.
    errors : array-like of shape (n_candidates,)
        Its calibration error over environments, as a positive number.
    names : sequence of str, default=None
        Each candidate's entry in the legend. Candidates with the same name share a colour.
    legend_title : str, default=None
        What the names are.
    chosen : int, default=None
        The position of the candidate to circle.
    min_accuracy : float, default=None
        The threshold to draw.
    accuracy_name : str, default="accuracy"
        What the accuracies are, such as "auc".

    Attributes
    ----------
    ax_ : Axes
        Where it is drawn.
    figure_ : Figure
        The figure that holds it.

    Examples
    --------
    >>> from skunderspec.plotting import AccuracyCalibrationDisplay
    >>> display = AccuracyCalibrationDisplay([0.85, 0.74], [0.09, 0.02], names=["ERM", "CLOvE"])
    >>> display.plot().ax_.collections[1].get_offsets().tolist()  # CLOvE's point
    [[0.02, 0.74]]
    """

    accuracy_name = "accuracy"  # for a pickle that lacks it

    def __init__(
        self,
        accuracies: ArrayLike,
        errors: ArrayLike,
        *,
        names: Sequence[str] | None = None,
        legend_title: str | None = None,
        chosen: int | None = None,
        min_accuracy: float | None = None,
        accuracy_name: str = "accuracy",
    ) -> None:
        self.accuracies = np.asarray(accuracies)
        self.errors = np.asarray(errors)
        self.names = names
        self.legend_title = legend_title
        self.chosen = chosen
        self.min_accuracy = min_accuracy
        self.accuracy_name = accuracy_name

    @classmethod
    def from_search(
        cls,
        search: Any,
        *,
        accuracy: str | None = None,
        calibration: str | None = None,
        color_by: str | None = None,
        ax: Any = None,
    ) -> Self:
        """Plot the candidates of a fitted search that has both scorers.

        Parameters
        ----------
        search : GridSearchCV or RandomizedSearchCV
            If its ``refit`` is a :class:`~skunderspec.model_selection.CalibrationRefit`, that
            gives the threshold and the scorers' keys.
        accuracy : str, default=None
            The key of the accuracy in the search's ``scoring``; by default "accuracy".
        calibration : str, default=None
            The key of the calibration error; by default "ece".
        color_by : str, default=None
            A parameter of the search, whose values get a colour each.
        ax : Axes, default=None
            Where to draw. By default a new figure.

        Returns
        -------
        AccuracyCalibrationDisplay
        """
        results = _canvas.require(search, "cv_results_", "a fitted search")
        rule = search.refit if isinstance(search.refit, CalibrationRefit) else None
        accuracy = accuracy or (rule.accuracy if rule else "accuracy")
        calibration = calibration or (rule.calibration if rule else "ece")
        scores = accuracies_and_errors(results, accuracy, calibration)
        searched = sorted({name for params in results["params"] for name in params})
        check_parameter("color_by", color_by, one_of(None, *searched))
        names = [_describe(params.get(color_by, "not set")) for params in results["params"]]
        return cls(
            *scores,
            names=names if color_by else None,
            legend_title=color_by,
            chosen=getattr(search, "best_index_", None),
            min_accuracy=rule.min_accuracy if rule else None,
            accuracy_name=accuracy,
        ).plot(ax=ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw the candidates.

        Parameters
        ----------
        ax : Axes, default=None
            Where to draw. By default a new figure.

        Returns
        -------
        AccuracyCalibrationDisplay
            This display.
        """
        ax = _canvas.single_axes(ax, (6.4, 4.2))
        x, y = self.errors, self.accuracies
        codes, names = pd.factorize(
            np.full(len(x), "candidates") if self.names is None else np.asarray(self.names)
        )
        entries = []
        for code, name in enumerate(names):
            style = _canvas.series_style(code)
            points = ax.scatter(x[codes == code], y[codes == code], alpha=0.85, zorder=2, **style)
            entries.append((points, str(name)))
        if self.chosen is not None:
            ring = ax.scatter(x[self.chosen], y[self.chosen], s=170, fc="none", ec="k", zorder=3)
            entries.append((ring, "chosen"))
        if self.min_accuracy is not None:
            entries.append((ax.axhline(self.min_accuracy, **_canvas.GUIDE_LINE), "threshold"))
        placement = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
        _canvas.add_legend(
            ax, entries, title=self.legend_title, ncols=1 + len(entries) // 18, **placement
        )
        ax.margins(0.08)
        ax.set_xlim(left=0)
        ax.set_xlabel("Calibration error over environments")
        ax.set_ylabel(f"Validation {self.accuracy_name}", **_canvas.AS_TYPED)
        _canvas.open_frame(ax)
        self.ax_, self.figure_ = ax, ax.figure
        return self


def _describe(value: Any) -> str:
    if hasattr(value, "get_params"):
        return type(value).__name__
    return f"{value:g}" if isinstance(value, float) else str(value)
