"""The plots of an audit, as images that can stand inside its page."""

from __future__ import annotations

import warnings
from base64 import b64encode
from collections.abc import Callable
from io import BytesIO
from typing import Any

import numpy as np
import pandas as pd

from skunderspec.inspection._study import Study
from skunderspec.metrics import EnvironmentSummary
from skunderspec.metrics._measures import TITLES
from skunderspec.plotting import EnvironmentReportDisplay, ReliabilityDisplay, _canvas

MOST_SITES, _MOST_BARS = 50, 15
# Text stays text, so the browser finds a font for any script. The salt makes ids repeatable.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "audit"}


def reliability_curves(study: Study) -> dict[str, Any] | None:
    """All that the plot needs, so that an audit keeps no rows."""
    if study.is_numeric:
        return None
    display = ReliabilityDisplay.from_predictions(
        study.y_true,
        study.y_prob,
        groups=study.names[study.sites],
        labels=np.arange(study.y_prob.shape[1]) if study.y_prob.ndim > 1 else None,
        sample_weight=study.weights,
        layout="overlay",
        ax=_canvas.pyplot().Figure().add_subplot(),
    )
    return {name: getattr(display, name) for name in ("curves", "histograms", "limit", "top_label")}


def as_image(draw: Callable[[], Any]) -> str:
    """The figure that ``draw`` returns as a data URI, whatever the user's own style."""
    plt, file = _canvas.pyplot(), BytesIO()
    with plt.style.context(["default", _STYLE]), plt.ioff(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = draw()
        try:
            figure.savefig(file, format="svg", metadata=dict.fromkeys(["Creator", "Date"]))
        finally:
            plt.close(figure)
    return f"data:image/svg+xml;base64,{b64encode(file.getvalue()).decode()}"


def draw_forest(summary: EnvironmentSummary) -> Any:
    display = EnvironmentReportDisplay(summary.report.head(MOST_SITES), summary.forecast)
    first = display.plot(metrics=summary._measures()[:4]).ax_[0]
    if summary.forecast is not None:
        labels = [each.get_text() for each in first.get_yticklabels(minor=True)]
        first.set_yticklabels([each.replace("environment", "site") for each in labels], minor=True)
    return display.figure_


def draw_reliability(curves: dict[str, Any]) -> Any:
    return ReliabilityDisplay(**curves).plot(layout="overlay").figure_


def draw_gaps(table: pd.DataFrame, metric: str) -> Any:
    sizes = table[["case_mix", "relation"]].abs().sum(axis=1).to_numpy()
    table = table.iloc[np.argsort(-sizes, kind="stable")[:_MOST_BARS]]
    table = table.sort_values("gap", ascending=False, na_position="first")
    ax, rows = _canvas.single_axes(None, (4.8, 5.2)), np.arange(len(table))
    entries = [
        (ax.barh(rows + offset, table[column], 0.36, color=colour), label)
        for column, label, colour, offset in (
            ("case_mix", "case mix", "C0", -0.18),
            ("relation", "relation", "C1", 0.18),
        )
    ]
    entries.append((ax.plot(table["gap"], rows, "kD", markersize=4)[0], "their sum"))
    ax.axvline(0, color="0.3", linewidth=0.8)
    ax.set_yticks(rows, _canvas.as_text(table.index), size="small", **_canvas.AS_TYPED)
    ax.set(ylim=(len(rows) - 0.4, -0.6), xlabel=f"{TITLES[metric]} minus that of the others")
    ax.locator_params(axis="x", nbins=5)
    _canvas.open_frame(ax)
    _canvas.add_legend(ax.figure, entries, loc="outside upper center", ncols=3, frameon=False)
    return ax.figure
