"""Reliability curves, one per environment."""

from __future__ import annotations

from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from skunderspec._parameters import AUTO, BOOLEAN, check_parameter, integer, number, one_of
from skunderspec._validation import encode_groups
from skunderspec.metrics._binned import bin_edges, check_bins
from skunderspec.metrics._environments import environment_rows
from skunderspec.metrics._predictions import check_predictions
from skunderspec.plotting import _canvas
from skunderspec.plotting._curves import (
    band_multipliers,
    excess_gap,
    reliability_curve,
    score_histogram,
    smooth_reliability_curve,
)
from skunderspec.plotting._from_estimator import FromEstimator

_MAX_COLOURED, _MAX_PANELS = 4, 100
# The histograms lie below the curves, between these shares of the axis' height.
_STRIP_BOTTOM, _STRIP_HEIGHT = -0.2, 0.16


class ReliabilityDisplay(FromEstimator):
    """Observed against predicted frequency in each environment, with bands and histograms.

    A calibrated model follows the diagonal. The bands are pointwise Wilson intervals.
    Make it with :meth:`from_estimator` or :meth:`from_predictions`.

    Parameters
    ----------
    curves : DataFrame
        One row per point, indexed by environment: ``predicted``, ``observed``, the band's ``low``
        and ``high``, and ``n_samples``, the rows nearest to the point.
    histograms : DataFrame
        One row per environment: the share of its scores in equal bins from 0 to ``limit``. The
        last bin also holds the scores beyond it.
    limit : float, default=1.0
        Where both axes end.
    top_label : bool, default=False
        Whether the scores are confidences in the predicted class.
    smooth : bool, default=False
        Whether to draw lines with no markers.

    Attributes
    ----------
    ax_ : Axes, or ndarray of Axes with one per environment
        Where it is drawn.
    figure_ : Figure
        The figure that holds it.

    Examples
    --------
    >>> import numpy as np
    >>> from skunderspec.plotting import ReliabilityDisplay
    >>> rng = np.random.default_rng(0)
    >>> risk, groups = rng.uniform(size=600), np.repeat(["A", "B"], 300)
    >>> y = rng.uniform(size=600) < np.where(groups == "B", risk**2, risk)
    >>> ReliabilityDisplay.from_predictions(y, risk, groups=groups, n_bins=2).curves.round(2)
                 predicted  observed   low  high  n_samples
    environment
    A                 0.28      0.29  0.23  0.37        150
    A                 0.80      0.79  0.72  0.85        150
    B                 0.28      0.08  0.05  0.13        150
    B                 0.75      0.55  0.47  0.63        150
    """

    smooth = False  # for a pickle that lacks it

    def __init__(
        self,
        curves: pd.DataFrame,
        histograms: pd.DataFrame,
        *,
        limit: float = 1.0,
        top_label: bool = False,
        smooth: bool = False,
    ) -> None:
        self.curves = curves
        self.histograms = histograms
        self.limit = limit
        self.top_label = top_label
        self.smooth = smooth

    @classmethod
    def from_predictions(
        cls,
        y_true: ArrayLike,
        y_prob: ArrayLike,
        *,
        groups: ArrayLike,
        smooth: bool = False,
        n_bins: int | str = "auto",
        strategy: str = "quantile",
        clusters: ArrayLike | None = None,
        confidence_level: float = 0.95,
        labels: ArrayLike | None = None,
        pos_label: Any = None,
        sample_weight: ArrayLike | None = None,
        layout: str = "auto",
        ax: Any = None,
    ) -> Self:
        """Plot the curves of given probabilities.

        Parameters
        ----------
        y_true : array-like of shape (n_samples,)
            The labels, of any type.
        y_prob : array-like of shape (n_samples,) or (n_samples, n_classes)
            The probabilities. Three or more columns mean the top label, unless ``pos_label``
            names a class.
        groups : array-like of shape (n_samples,)
            Each row's environment.
        smooth : bool, default=False
            Whether to draw a smooth curve in place of bins. It averages over neighbouring scores
            with a Gaussian kernel, which narrows as an environment's rows grow.
        n_bins : int or "auto", default="auto"
            "auto" is the cube root of an environment's rows, at most 15.
        strategy : {"quantile", "uniform"}, default="quantile"
            Bins of equal weight, or of equal width.
        clusters : array-like of shape (n_samples,), default=None
            Labels such as patient ids, for rows that are not independent. They widen the bands.
        confidence_level : float, default=0.95
            The coverage of the bands.
        labels : array-like of shape (n_classes,), default=None
            The class of each column. By default the sorted labels of ``y_true``.
        pos_label : label, default=None
            The class to set against the rest. By default the second of two classes.
        sample_weight : array-like of shape (n_samples,), default=None
            The importance of each row.
        layout : {"auto", "overlay", "grid"}, default="auto"
            See :meth:`plot`.
        ax : Axes or array-like of Axes, default=None
            Where to draw. By default a new figure.

        Returns
        -------
        ReliabilityDisplay
        """
        check_parameter("smooth", smooth, BOOLEAN)
        check_parameter("n_bins", n_bins, AUTO | integer(1))
        check_bins(1 if isinstance(n_bins, str) else n_bins, strategy)
        check_parameter("confidence_level", confidence_level, number(0, 1, strict=True))
        edges = () if isinstance(n_bins, str) else bin_edges(n_bins, strategy)
        predictions = check_predictions(y_true, y_prob, sample_weight, labels, pos_label, edges)
        names, row_sets = environment_rows(groups, predictions.weights)
        sites = [predictions.take(rows).forecasts() for rows in row_sets]
        units = (
            None
            if clusters is None
            else encode_groups(clusters, len(predictions.weights), "clusters").codes
        )
        pairs = zip(sites, band_multipliers(sites, row_sets, units, confidence_level), strict=True)
        binned = partial(reliability_curve, n_bins=n_bins, strategy=strategy)
        make_curve = smooth_reliability_curve if smooth else binned
        curves = pd.concat([make_curve(site, z=z) for site, z in pairs], keys=names).droplevel(-1)
        # With rare events, the full square would be nearly empty.
        highest = curves[["predicted", "observed"]].max(axis=None)
        limit = 1.25 * highest if 0 < highest < 0.45 else 1.0
        histograms = pd.DataFrame([score_histogram(site, limit) for site in sites], index=names)
        top_label = not predictions.is_binary
        display = cls(curves, histograms, limit=limit, top_label=top_label, smooth=smooth)
        return display.plot(ax=ax, layout=layout)

    def plot(self, ax: Any = None, *, layout: str = "auto") -> Self:
        """Draw the curves.

        Parameters
        ----------
        ax : Axes or array-like of Axes, default=None
            One for an overlay, or one per environment for a grid. By default a new figure.
        layout : {"auto", "overlay", "grid"}, default="auto"
            An overlay colours the four environments that stray furthest beyond their bands, and
            greys the rest. A grid has a panel for each. "auto" follows ``ax`` if that is given,
            and else makes a grid for 5 to 100 environments.

        Returns
        -------
        ReliabilityDisplay
            This display.
        """
        check_parameter("layout", layout, one_of("auto", "overlay", "grid"))
        if layout == "auto":
            many = _MAX_COLOURED < len(self.histograms) <= _MAX_PANELS
            layout = "grid" if (many if ax is None else np.size(ax) > 1) else "overlay"
        self.ax_ = self._plot_grid(ax) if layout == "grid" else self._plot_overlay(ax)
        self.figure_ = np.ravel(self.ax_)[0].figure
        return self

    def _plot_overlay(self, ax: Any) -> Any:
        ax = _canvas.single_axes(ax, (4.8, 5.2))
        curves, names = self._curve_list(), _canvas.as_text(self.histograms.index)
        ranking = np.argsort([-excess_gap(curve) for curve in curves], kind="stable")
        entries = [
            (self._draw(ax, curves[site], site, f"C{colour}", 0.15), names[site])
            for colour, site in enumerate(np.sort(ranking[:_MAX_COLOURED]))
        ]
        grey = [
            ax.plot("predicted", "observed", data=curves[site], color="0.78", lw=0.7, zorder=0.5)[0]
            for site in ranking[_MAX_COLOURED:]
        ]
        if grey:
            entries.append((grey[0], f"{len(grey)} more"))
        _canvas.add_legend(ax, entries, loc="upper left")
        self._finish(ax, n_ticks=5)
        x_label, y_label = self._axis_labels()
        ax.set(xlabel=x_label, ylabel=y_label)
        return ax

    def _plot_grid(self, ax: Any) -> np.ndarray:
        n_sites = len(self.histograms)
        n_columns = _canvas.grid_columns(n_sites)
        side = 1.5 if n_sites > 20 else 2.0
        axes = _canvas.panel_grid(ax, n_sites, n_columns, (side, 1.2 * side))
        names = _canvas.as_text(self.histograms.index)
        for site, (panel, curve) in enumerate(zip(axes, self._curve_list(), strict=True)):
            self._draw(panel, curve, site, "C0", 0.25)
            self._finish(panel, n_ticks=2)
            size = _canvas.fitting_size(names[site], side)
            panel.set_title(names[site], size=size, **_canvas.AS_TYPED)
            count = f"n = {curve['n_samples'].sum():,}"
            panel.text(0.04, 0.97, count, va="top", size="x-small", transform=panel.transAxes)
            panel.tick_params(labelsize="x-small")
            if ax is None:
                panel.tick_params(
                    labelleft=site % n_columns == 0, labelbottom=site + n_columns >= n_sites
                )
        if ax is None:
            x_label, y_label = self._axis_labels()
            axes[0].figure.supxlabel(x_label, size="medium")
            axes[0].figure.supylabel(y_label, size="medium")
        return axes

    def _curve_list(self) -> list[pd.DataFrame]:
        return [curve for _, curve in self.curves.groupby(level=0, sort=False)]

    def _draw(self, ax: Any, curve: pd.DataFrame, site: int, colour: str, alpha: float) -> Any:
        x, low, high = curve["predicted"], curve["low"], curve["high"]
        if len(curve) > 1:
            ax.fill_between(x, low, high, color=colour, alpha=alpha, linewidth=0)
        else:
            ax.vlines(x, low, high, color=colour, alpha=2 * alpha, linewidth=4)
        shares, bottom = self.histograms.iloc[site].to_numpy(), _STRIP_BOTTOM * self.limit
        heights = bottom + _STRIP_HEIGHT * self.limit * shares / shares.max()
        edges = np.linspace(0, self.limit, len(shares) + 1)
        fill = {"fill": True, "facecolor": (colour, alpha), "edgecolor": colour, "linewidth": 0.7}
        ax.stairs(heights, edges, baseline=bottom, **fill)
        style = "-" if self.smooth and len(curve) > 1 else "o-"
        return ax.plot(x, curve["observed"], style, color=colour, markersize=3, linewidth=1.3)[0]

    def _finish(self, ax: Any, n_ticks: int) -> None:
        limit = self.limit
        ax.plot([0, limit], [0, limit], **_canvas.GUIDE_LINE)
        ax.axhline(-0.02 * limit, color="0.85", linewidth=0.6)
        ticks = _canvas.pyplot().MaxNLocator(n_ticks, steps=[1, 2, 5]).tick_values(0, limit)
        ticks = ticks[(ticks >= 0) & (ticks <= limit * 1.001)]
        ax.set(xticks=ticks, yticks=ticks)
        ax.set(xlim=(-0.02 * limit, 1.02 * limit), ylim=(_STRIP_BOTTOM * limit, 1.02 * limit))
        _canvas.open_frame(ax)

    def _axis_labels(self) -> tuple[str, str]:
        if self.top_label:
            return "Confidence in the top label (histogram below)", "Accuracy"
        return "Predicted probability (histogram below)", "Observed frequency"
