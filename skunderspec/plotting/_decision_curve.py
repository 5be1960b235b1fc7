"""Net benefit against the threshold, in each environment."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from skunderspec._parameters import BOOLEAN, check_parameter, number
from skunderspec._validation import encode_groups
from skunderspec.metrics._decisions import check_thresholds
from skunderspec.metrics._environments import environment_rows
from skunderspec.metrics._predictions import check_predictions, refuse_assumed_event
from skunderspec.plotting import _canvas
from skunderspec.plotting._curves import band_multipliers, decision_curve, usual_thresholds
from skunderspec.plotting._from_estimator import FromEstimator

_MAX_PANELS, _MAX_OVERLAID = 100, 10
_TREAT_ALL: dict[str, Any] = {"linestyle": "--", "linewidth": 1}


class DecisionCurveDisplay(FromEstimator):
    """A model's net benefit in each environment, beside treating all rows and treating none.

    The model is worth using at the thresholds where its curve lies above both others; see
    :func:`~skunderspec.metrics.net_benefit`. The bands are pointwise.
    Make it with :meth:`from_estimator` or :meth:`from_predictions`.

    Parameters
    ----------
    curves : DataFrame
        One row per threshold, indexed by environment: ``threshold``, ``net_benefit``, the band's
        ``low`` and ``high``, and ``treat_all``.
    standardized : bool, default=False
        Whether the benefits were divided by the prevalence.

    Attributes
    ----------
    ax_ : ndarray of Axes with one per environment, or the single Axes that was given
        Where it is drawn.
    figure_ : Figure
        The figure that holds it.

    Examples
    --------
    >>> import numpy as np
    >>> from skunderspec.plotting import DecisionCurveDisplay
    >>> rng = np.random.default_rng(0)
    >>> risk, groups = rng.uniform(size=2000), np.repeat(["A", "B"], 1000)
    >>> y = rng.uniform(size=2000) < np.where(groups == "B", risk**3, risk)
    >>> cuts = [0.2, 0.6]
    >>> display = DecisionCurveDisplay.from_predictions(y, risk, groups=groups, thresholds=cuts)
    >>> display.curves.round(3)
                 threshold  net_benefit    low   high  treat_all
    environment
    A                  0.2        0.416  0.380  0.452      0.398
    A                  0.6        0.222  0.179  0.264     -0.205
    B                  0.2        0.119  0.087  0.151      0.065
    B                  0.6       -0.028 -0.075  0.019     -0.870
    """

    def __init__(self, curves: pd.DataFrame, *, standardized: bool = False) -> None:
        self.curves = curves
        self.standardized = standardized

    @classmethod
    def from_predictions(
        cls,
        y_true: ArrayLike,
        y_prob: ArrayLike,
        *,
        groups: ArrayLike,
        thresholds: ArrayLike | None = None,
        standardized: bool = False,
        clusters: ArrayLike | None = None,
        confidence_level: float = 0.95,
        labels: ArrayLike | None = None,
        pos_label: Any = None,
        sample_weight: ArrayLike | None = None,
        ax: Any = None,
    ) -> Self:
        """Plot the curves of given probabilities.

        Parameters
        ----------
        y_true : array-like of shape (n_samples,)
            The labels, of any type.
        y_prob : array-like of shape (n_samples,) or (n_samples, n_classes)
            As for :func:`~skunderspec.metrics.net_benefit`.
        groups : array-like of shape (n_samples,)
            Each row's environment, of which there may be 100.
        thresholds : array-like of shape (n_thresholds,), default=None
            Those that someone might choose. By default from 0 to where few rows are treated.
        standardized : bool, default=False
            Whether to divide by each environment's prevalence, so that a perfect model has 1.
        clusters : array-like of shape (n_samples,), default=None
            Labels such as patient ids, for rows that are not independent. They widen the bands.
        confidence_level : float, default=0.95
            The coverage of the bands.
        labels : array-like of shape (n_classes,), default=None
            The class of each column. By default the sorted labels of ``y_true``.
        pos_label : label, default=None
            The class whose rows should be treated. By default the second of two classes.
        sample_weight : array-like of shape (n_samples,), default=None
            The importance of each row.
        ax : Axes or array-like of Axes, default=None
            See :meth:`plot`.

        Returns
        -------
        DecisionCurveDisplay
        """
        check_parameter("standardized", standardized, BOOLEAN)
        check_parameter("confidence_level", confidence_level, number(0, 1, strict=True))
        edges = () if thresholds is None else check_thresholds(thresholds, "thresholds")
        predictions = check_predictions(y_true, y_prob, sample_weight, labels, pos_label, edges)
        refuse_assumed_event(y_true, y_prob, labels, pos_label)
        names, row_sets = environment_rows(groups, predictions.weights)
        _check_count(len(names), _MAX_PANELS)
        grid = np.unique(usual_thresholds(predictions.forecasts()) if thresholds is None else edges)
        sites = [predictions.take(rows).forecasts() for rows in row_sets]
        units = (
            None
            if clusters is None
            else encode_groups(clusters, len(predictions.weights), "clusters").codes
        )
        pairs = zip(sites, band_multipliers(sites, row_sets, units, confidence_level), strict=True)
        curves = pd.concat(
            [decision_curve(site, grid, z, standardized) for site, z in pairs], keys=names
        )
        return cls(curves.droplevel(-1), standardized=standardized).plot(ax=ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw the curves.

        Parameters
        ----------
        ax : Axes or array-like of Axes, default=None
            One per environment, or a single one on which up to 10 are overlaid. By default a new
            figure with a panel for each.

        Returns
        -------
        DecisionCurveDisplay
            This display.
        """
        keys, curves = zip(*self.curves.groupby(level=0, sort=False), strict=True)
        is_overlay = ax is not None and np.ndim(ax) == 0
        _check_count(len(curves), _MAX_OVERLAID if is_overlay else _MAX_PANELS)
        draw = self._plot_overlay if is_overlay else self._plot_grid
        self.ax_ = draw(ax, _canvas.as_text(keys), curves)
        self.figure_ = np.ravel(self.ax_)[0].figure
        return self

    def _plot_overlay(self, ax: Any, names: list[str], curves: tuple[pd.DataFrame, ...]) -> Any:
        lines = [_draw(ax, curve, f"C{site}", f"C{site}") for site, curve in enumerate(curves)]
        guides = [(ax.plot([], color="0.45", **_TREAT_ALL)[0], "treat all")]
        guides.append((_finish(ax, self.curves), "treat none"))
        entries = [(model, name) for (model, _), name in zip(lines, names, strict=True)]
        _canvas.add_legend(ax, entries + guides, loc="upper right")
        ax.set(xlabel="Threshold", ylabel=self._y_label())
        return ax

    def _plot_grid(self, ax: Any, names: list[str], curves: tuple[pd.DataFrame, ...]) -> np.ndarray:
        side = 3.4 if len(names) <= 3 else 2.3 if len(names) <= 20 else 1.7
        n_columns = len(names) if len(names) <= 4 else _canvas.grid_columns(len(names))
        axes = _canvas.panel_grid(ax, len(names), n_columns, (side, 0.9 * side))
        for panel, name, curve in zip(axes, names, curves, strict=True):
            lines = [*_draw(panel, curve, "C0", "0.45"), _finish(panel, curve)]
            panel.set_title(name, size=_canvas.fitting_size(name, side), **_canvas.AS_TYPED)
            panel.tick_params(labelsize="x-small")
        entries = list(zip(lines, ["model", "treat all", "treat none"], strict=True))
        if ax is None:
            figure = axes[0].figure
            _canvas.add_legend(figure, entries, loc="outside upper center", ncols=3, frameon=False)
            figure.supxlabel("Threshold", size="medium")
            figure.supylabel(self._y_label(), size="medium")
        else:
            _canvas.add_legend(axes[0], entries, loc="upper right")
            for panel in axes:
                panel.set(xlabel="Threshold", ylabel=self._y_label())
        return axes

    def _y_label(self) -> str:
        return "Net benefit / prevalence" if self.standardized else "Net benefit"


def _check_count(n_environments: int, limit: int) -> None:
    if n_environments > limit:
        raise ValueError(
            f"There are {n_environments:,} environments. A grid of decision curves holds "
            f"{_MAX_PANELS}, and a single ax {_MAX_OVERLAID}. Pass the rows of fewer."
        )


def _draw(ax: Any, curve: pd.DataFrame, colour: str, all_colour: str) -> list[Any]:
    """The lines of the model and of treating all."""
    x, marker = curve["threshold"], "o" if len(curve) < 10 else ""
    ax.fill_between(x, curve["low"], curve["high"], color=colour, alpha=0.2, linewidth=0)
    return [
        *ax.plot(x, curve["net_benefit"], color=colour, marker=marker, ms=3, lw=1.5, zorder=3),
        *ax.plot(x, curve["treat_all"], color=all_colour, marker=marker, ms=3, **_TREAT_ALL),
    ]


def _finish(ax: Any, curves: pd.DataFrame) -> Any:
    """Frame the benefits, with a strip for harm, which has no bound. Return the line of none."""
    top = np.fmax(curves[["high", "treat_all"]].max(axis=None), 0) or 1
    ax.set_ylim(-0.25 * top, 1.05 * top)
    ax.margins(x=0.01)
    ax.locator_params(nbins=5, steps=[1, 2, 5, 10])
    if curves["net_benefit"].isna().all():
        ax.text(0.5, 0.6, "no events", ha="center", color="0.45", transform=ax.transAxes)
    _canvas.open_frame(ax)
    return ax.axhline(0, color="k", linewidth=0.8)
