"""The report and the forecast as one small table, for a person to read."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from shutil import get_terminal_size
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from skunderspec._saving import Saved
from skunderspec._warn import warn
from skunderspec.exceptions import EnvironmentWarning
from skunderspec.metrics._forecast import MIN_ENVIRONMENTS, environment_forecast
from skunderspec.metrics._measures import NUMERIC, TITLES, check_measures
from skunderspec.metrics._predictions import positive_class
from skunderspec.metrics._report import environment_report

_DEFAULT_MEASURES = ("observed_expected", "slope", "auc")
_DEFAULT_DECISIONS = ("net_benefit", "sensitivity", "specificity", "ppv", "npv")
_IN_TARGET_UNITS = ("rmse", "mae", "bias")
_LINE_WIDTH, _MAX_SHOWN, _GAP = 120, 100, "  "


def environment_summary(
    y_true: ArrayLike,
    y_prob: ArrayLike,
    *,
    groups: ArrayLike,
    y_prob_new: ArrayLike | None = None,
    clusters_new: ArrayLike | None = None,
    measures: str | Sequence[str] | None = None,
    **report_params: Any,
) -> EnvironmentSummary:
    """A compact table of each environment's estimates and intervals, with the forecast below.

    Parameters
    ----------
    y_true : array-like of shape (n_samples,)
        The labels, of any type, or a numeric target.
    y_prob : array-like of shape (n_samples,) or (n_samples, n_classes)
        The probability of the positive class, or of every class, on rows new to the model.
        For a numeric target, its predictions.
    groups : array-like of shape (n_samples,)
        Each row's environment. With fewer than three there is no forecast.
    y_prob_new : array-like of shape (n_new,) or (n_new, n_classes), default=None
        The model's output on unlabeled rows of a new environment, which the forecast is then for.
    clusters_new : array-like of shape (n_new,), default=None
        Labels such as patient ids, if those rows are not independent.
    measures : str or sequence of str, default=None
        The measures to show. By default "observed_expected", "slope" and "auc", and the five
        that a ``threshold`` adds, or all five of a numeric target.
    **report_params
        Passed to :func:`environment_report`, such as ``threshold`` and ``random_state``.

    Returns
    -------
    EnvironmentSummary
        Print it, or end a notebook's cell with it. ``report`` and ``forecast`` hold the numbers.

    Examples
    --------
    >>> import numpy as np
    >>> from skunderspec.metrics import environment_summary
    >>> rng = np.random.default_rng(0)
    >>> risk, groups = rng.uniform(size=1000), np.repeat(["north", "south"], 500)
    >>> y = rng.uniform(size=1000) < np.where(groups == "south", risk**2, risk)
    >>> environment_summary(y, risk, groups=groups, random_state=0)
           Rows  Events  Observed / expected  Calibration slope                AUC
    north   500     267    1.01 [0.94, 1.08]  1.02 [0.85, 1.22]  0.83 [0.80, 0.87]
    south   500     182    0.72 [0.66, 0.79]  1.34 [1.11, 1.57]  0.87 [0.84, 0.90]
    """
    if measures is not None:
        check_measures(measures, "measures")
    report, forecast = report_and_forecast(
        y_true, y_prob, groups, y_prob_new, clusters_new, report_params
    )
    if "n_events" not in report:
        return EnvironmentSummary(report, forecast, measures)
    event = positive_class(y_true, y_prob, *map(report_params.get, ("labels", "pos_label")))
    title = "Correct" if event is None else "Events" if event == 1 else f"Events ({event})"
    return EnvironmentSummary(report, forecast, measures, title)


def report_and_forecast(
    y_true: ArrayLike,
    y_prob: ArrayLike,
    groups: ArrayLike,
    y_prob_new: ArrayLike | None,
    clusters_new: ArrayLike | None,
    params: dict[str, Any],
) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    report = environment_report(y_true, y_prob, groups=groups, **params)
    if len(report) < MIN_ENVIRONMENTS:
        if y_prob_new is not None:
            warn(
                f"There is no forecast for y_prob_new: it takes {MIN_ENVIRONMENTS} known "
                f"environments, and there are {len(report)}.",
                EnvironmentWarning,
            )
        return report, None
    shared = {name: params[name] for name in params.keys() - {"n_resamples", "random_state"}}
    return report, environment_forecast(
        y_true, y_prob, groups=groups, y_prob_new=y_prob_new, clusters_new=clusters_new, **shared
    )


def forecast_labels(forecast: pd.DataFrame | None) -> list[str]:
    """The names of the two rows under the environments."""
    if forecast is None:
        return []
    if "implied" in forecast:
        return ["Typical with its scores", "New environment"]
    return ["Typical environment", "Next environment"]


def forecast_note(forecast: pd.DataFrame | None) -> str:
    """What a reader of those rows must be told, or ""."""
    if forecast is None or "outside" not in forecast or not forecast["outside"].any():
        return ""
    return "The new scores lie outside what the known environments show: this extrapolates."


@dataclass(eq=False, repr=False)
class EnvironmentSummary(Saved):
    """A report and its forecast, which print as a table of estimates with their intervals.

    :func:`environment_summary` makes one from predictions. It shows at most 100 environments.

    Parameters
    ----------
    report : DataFrame
        From :func:`environment_report`, or some of its rows.
    forecast : DataFrame, default=None
        From :func:`environment_forecast`.
    measures : str or sequence of str, default=None
        The measures to show, as in :func:`environment_summary`.
    events_title : str, default="Events"
        The heading of ``n_events``, which can say what was counted.
    """

    report: pd.DataFrame
    forecast: pd.DataFrame | None = None
    measures: str | Sequence[str] | None = None
    events_title: str = "Events"

    def __post_init__(self) -> None:
        self._measures()

    @staticmethod
    def _migrate(state: dict[str, Any], version: int) -> None:
        for key in ("report", "forecast"):
            if state[key] is not None:
                columns, index, name = state[key]
                state[key] = pd.DataFrame(columns, pd.Index(index, name=name))

    def to_frame(self) -> pd.DataFrame:
        """Return the table of every environment as text, to export or to style.

        No spreadsheet takes any of it for a formula: a name such as ``=1+1`` gets a leading
        apostrophe, and a cell that opens with a minus sign a leading space.
        """
        cells = self._cells().replace(r"^-(?=.*\[)", " -", regex=True)
        return cells.rename(index=_spreadsheet_text, columns=_spreadsheet_text)

    def _cells(self) -> pd.DataFrame:
        report, forecast, below = self.report, self.forecast, forecast_labels(self.forecast)
        columns = {
            title: [f"{count:,}" for count in report[name]] + [""] * len(below)
            for name, title in (("n_samples", "Rows"), ("n_events", _printable(self.events_title)))
            if name in report
        }
        for name in self._measures():
            cells = report.reindex(columns=[name, f"{name}_low", f"{name}_high"]).to_numpy(float)
            has_units, pooled = name in _IN_TARGET_UNITS, []
            style = _digits(cells, has_units), 1e15 if has_units else 1000
            if forecast is not None:
                row = forecast.reindex([name]).iloc[0]
                pooled = [row[["estimate", "low", "high"]], [np.nan, *row["new_low":"new_high"]]]
            columns[TITLES[name]] = [_cell(each, *style) for each in [*cells, *pooled]]
        return pd.DataFrame(columns, index=[*map(_printable, as_text(report.index)), *below])

    def __repr__(self) -> str:
        table = self._shown()
        names = _padded("", table.index, str.ljust)
        columns = [_padded(title, cells, str.rjust) for title, cells in table.items()]
        blocks, width = [], min(get_terminal_size((_LINE_WIDTH, 0)).columns, _LINE_WIDTH)
        for block in _wrapped(columns, width - len(names[0])):
            lines = [_GAP.join(cells).rstrip() for cells in zip(names, *block, strict=True)]
            if self.forecast is not None:
                lines.insert(-2, "-" * len(lines[0]))
            blocks.append("\n".join(lines))
        return "\n\n".join(filter(None, [*blocks, forecast_note(self.forecast)]))

    def _repr_html_(self) -> str:
        # These classes keep MathJax 2 and 3 from typesetting a name between two "$".
        classes = ["tex2jax_ignore", "mathjax_ignore"]
        with pd.option_context("display.max_colwidth", None):
            table = self._shown().to_html(classes=classes, border=0).replace("$", "<span>$</span>")
        note = forecast_note(self.forecast)
        return f"<div>{table}<p>{note}</p></div>" if note else table

    def _measures(self) -> list[str]:
        default = [
            *_DEFAULT_MEASURES,
            *(name for name in _DEFAULT_DECISIONS if name in self.report),
        ]
        default = list(NUMERIC) if "rmse" in self.report else default
        chosen = default if self.measures is None else self.measures
        return check_measures(chosen, "measures", self.report.columns)

    def _shown(self) -> pd.DataFrame:
        table, n_sites = self._cells(), len(self.report)
        if n_sites <= _MAX_SHOWN:
            return table
        rest = pd.DataFrame("", [f"and {n_sites - _MAX_SHOWN:,} more"], table.columns)
        return pd.concat([table.iloc[:_MAX_SHOWN], rest, table.iloc[n_sites:]])


def as_text(names: Iterable[Any]) -> list[str]:
    """Names for a table or a plot; dates lose their midnights."""
    names = list(names)
    index = pd.Index(names, tupleize_cols=False)
    if isinstance(index, pd.DatetimeIndex):
        return index.astype(str).tolist()
    return [str(name) for name in names]


def _printable(name: str) -> str:
    """A line break or a terminal's escape code is spelled out."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in name)


def _spreadsheet_text(text: str) -> str:
    is_formula = re.match(r"\s*[=+\-@]", text) and not re.fullmatch(r"-[\d.]+", text)
    return f"'{text}" if is_formula else text


def _digits(cells: np.ndarray, has_units: bool) -> int:
    """Two decimals, or as many as it takes to tell the ends of the narrowest interval apart."""
    widths = cells[:, 2] - cells[:, 1]
    sizes = np.abs(cells[:, 0]) / 10 if np.isnan(widths).all() else widths
    sizes = sizes[sizes > 0]
    needed = -math.floor(np.log10(sizes.min())) if len(sizes) else 2
    return min(max(needed + 1, 0), 12) if has_units else min(max(needed, 2), 4)


def _cell(values: Iterable[float], digits: int, largest: float) -> str:
    def number(value: float) -> str:
        return f"{value:z.{digits}f}" if abs(value) < largest else f"{value:.0e}"

    estimate, low, high = values
    parts = [] if np.isnan(estimate) else [number(estimate)]
    interval = [] if np.isnan(low) else [f"[{number(low)}, {number(high)}]"]
    return " ".join(parts + interval) or "undefined"


def _padded(title: str, cells: Iterable[str], pad: Callable[[str, int], str]) -> list[str]:
    texts = [title, *cells]
    width = max(map(len, texts))
    return [pad(text, width) for text in texts]


def _wrapped(columns: list[list[str]], room: int) -> Iterator[list[list[str]]]:
    """The columns in blocks that each fit on a line."""
    block: list[list[str]] = []
    for column in columns:
        if block and sum(len(_GAP + each[0]) for each in [*block, column]) > room:
            yield block
            block = []
        block.append(column)
    yield block
