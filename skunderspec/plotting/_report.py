"""A forest plot of the environment report, with the forecast under it."""

from __future__ import annotations

from collections.abc import Sequence
from textwrap import fill
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import is_regressor

from skunderspec._parameters import NONE, check_parameter, one_of
from skunderspec._rows import count_rows
from skunderspec._validation import encode_groups
from skunderspec.metrics._measures import IF_CALIBRATED, TITLES, check_measures
from skunderspec.metrics._summary import forecast_labels, forecast_note, report_and_forecast
from skunderspec.plotting import _canvas

_DEFAULT_METRICS = ("observed_expected", "slope", "ece", "auc")
_NUMERIC_METRICS = ("rmse", "bias", "slope", "r2")
_MAX_ROWS = 500
_SUMMARY_ROWS = np.array([0.3, 1.3])  # below the last environment's: typical, next


class EnvironmentReportDisplay:
    """Forest plot of an :func:`~skunderspec.metrics.environment_report`, above its forecast.

    An interval that excludes a calibrated model's value is red; by chance, one in twenty is.
    For the ECE that value is a tick of the environment's own. Under the environments, a diamond
    spans the interval of the typical one, and a bar that of the next.

    Parameters
    ----------
    report : DataFrame
        The report, or some of its rows.
    forecast : DataFrame, default=None
        From :func:`~skunderspec.metrics.environment_forecast`. The class methods compute it
        where there are at least three environments.

    Attributes
    ----------
    ax_ : ndarray of Axes
        One per metric.
    figure_ : Figure
        The figure that holds them.

    Examples
    --------
    >>> import numpy as np
    >>> from skunderspec.plotting import EnvironmentReportDisplay
    >>> rng = np.random.default_rng(0)
    >>> risk, groups = rng.uniform(size=3000), np.repeat(list("ABCDEF"), 500)
    >>> y = rng.uniform(size=3000) < risk**2
    >>> display = EnvironmentReportDisplay.from_predictions(y, risk, groups=groups, random_state=0)
    >>> display.forecast.loc["observed_expected", ["estimate", "new_low", "new_high"]].round(2)
    estimate    0.66
    new_low     0.54
    new_high    0.79
    Name: observed_expected, dtype: float64
    """

    forecast = None  # for a pickle that lacks it

    def __init__(self, report: pd.DataFrame, forecast: pd.DataFrame | None = None) -> None:
        self.report = report
        self.forecast = forecast

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: ArrayLike,
        *,
        groups: ArrayLike,
        X_new: Any = None,
        **options: Any,
    ) -> Self:
        """Compute and plot the report of a fitted model.

        Parameters
        ----------
        estimator : classifier or regressor
            Fitted. A classifier needs ``predict_proba``.
        X : array-like of shape (n_samples, ...)
            Rows that the model was not trained on.
        y : array-like of shape (n_samples,)
            Their labels or targets.
        groups : array-like of shape (n_samples,)
            Their environments.
        X_new : array-like of shape (n_new, ...), default=None
            Unlabeled rows of a new environment, which the forecast is then for.
        **options
            Passed to :meth:`from_predictions`.

        Returns
        -------
        EnvironmentReportDisplay
        """
        if not hasattr(estimator, "predict_proba") and is_regressor(estimator):
            predict, options = estimator.predict, {"task": "regression", **options}
        else:
            predict, options = estimator.predict_proba, {"labels": estimator.classes_, **options}
        if X_new is not None:
            options["y_prob_new"] = predict(X_new)
        return cls.from_predictions(y, predict(X), groups=groups, **options)

    @classmethod
    def from_predictions(
        cls,
        y_true: ArrayLike,
        y_prob: ArrayLike,
        *,
        groups: ArrayLike,
        y_prob_new: ArrayLike | None = None,
        clusters_new: ArrayLike | None = None,
        metrics: str | Sequence[str] | None = None,
        sort_by: str | None = None,
        ax: Any = None,
        **report_params: Any,
    ) -> Self:
        """Compute and plot the report of given probabilities.

        Parameters
        ----------
        y_true : array-like of shape (n_samples,)
            The labels, of any type, or a numeric target.
        y_prob : array-like of shape (n_samples,) or (n_samples, n_classes)
            The probability of the positive class, or of every class, or numeric predictions.
        groups : array-like of shape (n_samples,)
            Each row's environment, of which there may be 500.
        y_prob_new : array-like of shape (n_new,) or (n_new, n_classes), default=None
            The model's output on unlabeled rows of a new environment, which the forecast is for.
        clusters_new : array-like of shape (n_new,), default=None
            Labels such as patient ids, if those rows are not independent.
        metrics : str or sequence of str, default=None
            The report's estimates to draw, a panel each. By default "observed_expected", "slope",
            "ece" and "auc", or for a numeric target "rmse", "bias", "slope" and "r2".
        sort_by : str, default=None
            A column of the report to order the environments by.
        ax : Axes or array-like of Axes, default=None
            One per metric. By default a new figure.
        **report_params
            Passed to :func:`~skunderspec.metrics.environment_report`.

        Returns
        -------
        EnvironmentReportDisplay
        """
        # What would stop the plot is found before the long computation.
        _canvas.pyplot()
        if metrics is not None:
            check_measures(metrics, "metrics")
        if groups is not None:
            _check_count(len(encode_groups(groups, count_rows(y_true)).names))
        tables = report_and_forecast(
            y_true, y_prob, groups, y_prob_new, clusters_new, report_params
        )
        return cls(*tables).plot(ax=ax, metrics=metrics, sort_by=sort_by)

    def plot(
        self,
        ax: Any = None,
        *,
        metrics: str | Sequence[str] | None = None,
        sort_by: str | None = None,
    ) -> Self:
        """Draw the report.

        Parameters
        ----------
        ax : Axes or array-like of Axes, default=None
            One per metric. By default a new figure.
        metrics : str or sequence of str, default=None
            The report's estimates to draw, a panel each. By default "observed_expected", "slope",
            "ece" and "auc", or for a numeric target "rmse", "bias", "slope" and "r2".
        sort_by : str, default=None
            A column of the report to order the environments by.

        Returns
        -------
        EnvironmentReportDisplay
            This display.
        """
        if metrics is None:
            metrics = _NUMERIC_METRICS if "rmse" in self.report else _DEFAULT_METRICS
        metrics = check_measures(metrics, "metrics", self.report.columns)
        check_parameter("sort_by", sort_by, NONE | one_of(*self.report.columns))
        report = self.report if sort_by is None else self.report.sort_values(sort_by)
        _check_count(len(report))
        names = _canvas.as_text(report.index)
        row_height = 0.3 if len(report) <= 20 else 0.19
        below = forecast_labels(self.forecast)
        width = 2.1 + 0.07 * max(map(len, names + below)) / len(metrics)
        height = 0.6 + row_height * (len(report) + 1.2 * len(below))
        axes = _canvas.panel_grid(ax, len(metrics), len(metrics), (width, height))
        entries: dict[str, Any] = {}
        for panel, metric in zip(axes, metrics, strict=True):
            pooled = (
                None
                if self.forecast is None
                else self.forecast.reindex([metric]).iloc[0, :5].astype(float)
            )
            entries |= _draw_forest(panel, report, metric, pooled)
        axes[0].set_yticks(range(len(report)), names, size="small", **_canvas.AS_TYPED)
        if below:
            places = len(report) + _SUMMARY_ROWS
            axes[0].set_yticks(places, below, minor=True, size="small", weight="bold")
        margin = {"transform": axes[-1].get_yaxis_transform(), "va": "center", "color": "0.35"}
        for row, count in enumerate(report["n_samples"]):
            axes[-1].text(1.03, row, f"n = {count:,}", size="x-small", **margin)
        if note := forecast_note(self.forecast):
            _write_note(axes[0], fill(note, 36 * len(axes)))
        self.ax_, self.figure_ = axes, axes[0].figure
        if entries and ax is None:
            pairs = [(handle, label) for label, handle in entries.items()]
            _canvas.add_legend(
                self.figure_, pairs, loc="outside lower center", ncols=len(metrics), frameon=False
            )
        return self


def _check_count(n_environments: int) -> None:
    if n_environments > _MAX_ROWS:
        raise ValueError(
            f"There are {n_environments:,} environments, and a plot holds {_MAX_ROWS}. Pass some "
            "rows of environment_report to EnvironmentReportDisplay, such as report.head(50)."
        )


def _draw_forest(
    ax: Any, report: pd.DataFrame, metric: str, pooled: pd.Series | None
) -> dict[str, Any]:
    """Draw one metric, and return what the legend should explain."""
    columns = [metric, f"{metric}_low", f"{metric}_high", f"{metric}_noise_floor"]
    estimate, low, high, floor = report.reindex(columns=columns).to_numpy(dtype=float).T
    rows, ideal = np.arange(len(report)), IF_CALIBRATED.get(metric, np.nan)
    forecast = np.full(5, np.nan) if pooled is None else pooled.to_numpy()
    points = np.r_[estimate, ideal, floor, forecast[0]]
    left, right = _limits(points, np.r_[low, high, forecast], high - low)
    for row in rows[::2]:
        ax.axhspan(row - 0.5, row + 0.5, color="0.955", linewidth=0, zorder=0)

    entries = {}
    if metric == "ece":  # what a calibrated model shows depends on the site
        ideal = floor
    elif metric in IF_CALIBRATED:
        entries["calibrated"] = ax.axvline(ideal, **_canvas.GUIDE_LINE)
    excludes = (low > ideal) | ((high < ideal) & (metric != "ece"))
    for chosen, colour in ((~excludes, "C0"), (excludes, _canvas.ALERT)):
        ends = low[chosen].clip(left, right), high[chosen].clip(left, right)
        ax.hlines(rows[chosen], *ends, color=colour, linewidth=1.3)
        (points,) = ax.plot(estimate[chosen], rows[chosen], "s", color=colour, markersize=4)
    if excludes.any():
        entries["interval excludes calibration"] = points
    if not np.isnan(floor).all():
        (entries["ECE if calibrated"],) = ax.plot(floor, rows, "k|", markersize=8)
    for row in rows[np.isnan(estimate)]:
        _write_undefined(ax, right, row)

    ax.set(xlim=(left, right), ylim=(len(rows) - 0.5, -0.5), yticks=[])
    if pooled is not None:
        _draw_forecast(ax, pooled, len(rows))
    ax.set_title(TITLES[metric], size="medium")
    has_short_labels = 0.02 < right - left < 1000 and abs(left) < 1000
    ax.locator_params(axis="x", nbins=5 if has_short_labels else 3, steps=[1, 2, 5, 10])
    ax.tick_params(axis="x", labelsize="small", labeltop=len(rows) > 25)
    ax.tick_params(axis="y", which="both", length=0, pad=7)
    ax.spines[["top", "right", "left"]].set_visible(False)
    return entries


def _draw_forecast(ax: Any, pooled: pd.Series, n_sites: int) -> None:
    (left, right), (typical, following) = ax.get_xlim(), n_sites + _SUMMARY_ROWS
    ax.axhline(n_sites - 0.35, color="0.7", linewidth=0.6)
    corners = pooled[["low", "estimate", "high", "estimate"]].clip(
        2 * left - right, 2 * right - left
    )
    ax.fill(corners, typical + np.array([0, -0.3, 0, 0.3]), color="0.15", linewidth=0.5)
    ends = pooled[["new_low", "new_high"]]
    ax.hlines(following, *ends.clip(left, right), color="0.15", linewidth=3)
    for edge, marker, is_cut in ((left, "<", ends.min() < left), (right, ">", ends.max() > right)):
        if is_cut:
            ax.plot(edge, following, marker, color="0.15", markersize=7, clip_on=False)
    if ends.hasnans:
        _write_undefined(ax, right, following)
    ax.set_ylim(following + 0.6, -0.5)


def _write_note(ax: Any, note: str) -> None:
    """A blank label holds the lines free, since a long one would push the panels apart."""
    label = ax.set_xlabel(" \n" * note.count("\n") + " ", size="small")
    style = {"va": "bottom", "size": "small", "color": _canvas.ALERT, "in_layout": False}
    ax.annotate(note, (0, 0), xycoords=(ax.transAxes, label), annotation_clip=False, **style)


def _write_undefined(ax: Any, right: float, row: float) -> None:
    ax.text(right, row, "undefined ", ha="right", va="center", size="x-small", color="0.45")


def _limits(points: np.ndarray, ends: np.ndarray, widths: np.ndarray) -> tuple[float, float]:
    """Room for every point and for the intervals' ends, except those far beyond the rest."""
    points, widths = points[np.isfinite(points)], widths[np.isfinite(widths)]
    if not len(points):
        return 0, 1
    reach = max(2 * np.median(widths) if len(widths) else 0, 0.6 * np.ptp(points))
    ends = np.r_[points, ends].clip(points.min() - reach, points.max() + reach)
    left, right = np.nanmin(ends), np.nanmax(ends)
    margin = 0.06 * (right - left) or 0.1
    return left - margin, right + margin
