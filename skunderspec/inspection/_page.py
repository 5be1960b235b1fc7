"""An audit's tables and plots, laid out in its template. The template escapes all text."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from skunderspec import __version__
from skunderspec.inspection import _figures
from skunderspec.inspection._explain import EnvironmentExplanation
from skunderspec.inspection._findings import Finding, Rank
from skunderspec.inspection._parts import reason_for
from skunderspec.inspection._wording import percent, printable
from skunderspec.metrics import EnvironmentSummary
from skunderspec.metrics._measures import TITLES
from skunderspec.metrics._summary import as_text, forecast_note

if TYPE_CHECKING:
    from skunderspec.inspection._result import Audit

_FEW_SITES, _MOST_ROWS = 12, 200


class Row(NamedTuple):
    name: str
    cells: list[str]
    style: str = ""  # "bad" or "pooled"
    marked: frozenset[int] = frozenset()  # positions in cells
    remarks: tuple[tuple[str, bool], ...] = ()  # sentences, and whether each is of a fault


class Table(NamedTuple):
    headings: list[str]
    rows: list[Row]
    note: str = ""


def render(audit: Audit, title: str, is_whole_page: bool) -> str:
    try:
        import jinja2
    except ImportError as error:
        raise ImportError(
            "The page needs Jinja2, which is in the plot extra: pip install 'skunderspec[plot]'"
        ) from error
    bad = list(dict.fromkeys(site for site, _ in audit._shortfalls))
    summary, explanation = audit.summary, audit.explanation
    if summary is not None:
        summary = replace(summary, report=summary.report.iloc[_bad_first(bad, len(summary.report))])
    tables = {
        "sites": summary and _sites(summary, bad, audit._shortfalls),
        "reasons": explanation and _reasons(explanation, bad),
        "recalibration": None
        if audit.recalibration is None
        else _recalibration(audit.recalibration),
        "threshold": audit.threshold and _threshold(audit.threshold.summary),
        "shortcuts": None if audit.shortcuts is None else _shortcuts(audit.shortcuts),
    }
    images, no_images = _images(summary, explanation, audit._reliability)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template(
        "page.html.jinja" if is_whole_page else "audit.html.jinja"
    ).render(
        audit=audit,
        title=title,
        subject=audit._subject,
        findings=[(finding, *_badge(finding)) for finding in audit._findings],
        measures=[] if summary is None else summary._measures(),
        metric="" if explanation is None else TITLES[explanation.metric],
        tables=tables,
        images=images,
        no_images=no_images,
        most_listed=_MOST_ROWS,
        most_plotted=_figures.MOST_SITES,
        version=__version__,
    )


def _badge(finding: Finding) -> tuple[str, str]:
    """A style and a word, since colour alone is lost in print."""
    if finding.is_problem:
        return "problem", "Problem"
    return {
        Rank.FORECAST: ("advice", "Forecast"),
        Rank.THRESHOLD: ("advice", "Threshold"),
        Rank.DOUBT: ("advice", "Note"),
        Rank.SOUND: ("sound", "Checked"),
        Rank.NOT_COMPUTED: ("missing", "Unknown"),
    }[Rank(finding.rank)]


def _bad_first(bad: list[int], n_sites: int) -> list[int]:
    return [*bad, *sorted(set(range(n_sites)) - set(bad))][:_MOST_ROWS]


def _sites(summary: EnvironmentSummary, bad: list[int], shortfalls: list[tuple[int, str]]) -> Table:
    """The summary's own cells, from a report whose bad sites are already first."""
    cells, rows = summary._cells(), []
    headings = list(cells.columns)
    for place, (name, row) in enumerate(cells.iterrows()):
        style = (
            "bad"
            if place < min(len(bad), len(summary.report))
            else "pooled"
            if place >= len(summary.report)
            else ""
        )
        measures = [each for site, each in shortfalls if style == "bad" and site == bad[place]]
        marked = frozenset(headings.index(TITLES[measure]) for measure in measures)
        rows.append(
            Row(
                name.replace("environment", "site") if style == "pooled" else name,
                list(row),
                style,
                marked,
            )
        )
    return Table(["Site", *headings], rows, forecast_note(summary.forecast))


def _reasons(explanation: EnvironmentExplanation, bad: list[int]) -> Table:
    table, rows = explanation.table, []
    names, order = as_text(table.index), _bad_first(bad, len(table))
    if len(table) > 1 and np.isnan(table["value"].iloc[-1]):  # the new site
        order = [len(table) - 1, *(site for site in order if site != len(table) - 1)]
        names[-1] = "New site"
    scale = table["others"].max()
    digits = max(2 - int(np.floor(np.log10(scale))), 0) if scale > 0 else 3
    for site in order:
        value, *changes = table[["value", "gap", "case_mix", "relation"]].iloc[site]
        cells = [
            _number(value, f"z,.{digits}f"),
            *(_number(each, f"+z,.{digits}f") for each in changes),
        ]
        is_brief = len(table) > _FEW_SITES and site not in bad and not np.isnan(value)
        reasons = explanation._reasons_at(site).iloc[: 1 if is_brief else None]
        remarks = tuple(zip(reasons["description"], reasons["is_fault"], strict=True))
        rows.append(
            Row(printable(names[site]), cells, "bad" if site in bad else "", remarks=remarks)
        )
    headings = ["Site", TITLES[explanation.metric], "Gap", "Case mix", "Relation"]
    return Table(headings, rows)


def _recalibration(table: pd.DataFrame) -> Table:
    rows = [
        Row(
            name.partition("_")[0].capitalize(),
            [
                f"{row.brier:.4f}",
                f"{row.worst_brier:.4f}",
                ""
                if name == "none"
                else f"{row.change:+z.4f} [{row.change_low:+z.4f}, {row.change_high:+z.4f}]",
            ],
        )
        for name, row in table.iterrows()
    ]
    return Table(
        ["Correction", "Mean Brier score", "At the worst site", "Change in the mean"], rows
    )


def _threshold(summary: pd.DataFrame) -> Table:
    rows = [
        Row(
            TITLES.get(name, "Share flagged"),
            ["" if np.isnan(each) else percent(each) for each in row],
        )
        for name, row in summary.iterrows()
    ]
    return Table(["Measure", "Lowest site", "Median site", "Highest site"], rows)


def _shortcuts(table: pd.DataFrame) -> Table | None:
    rows = [
        Row(
            printable(cue.description),
            [
                *(
                    _number(each, ".0%")
                    for each in (cue.agreement, cue.accuracy_holds, cue.accuracy_fails)
                ),
                cue.verdict,
            ],
            "bad" if cue.verdict == "shortcut" else "",
        )
        for cue in table.itertuples()
    ]
    headings = [
        "Cue",
        "Agrees with the outcome",
        "Accuracy where it does",
        "Where it does not",
        "Verdict",
    ]
    return Table(headings, rows) if rows else None


def _number(value: float, style: str) -> str:
    return "" if np.isnan(value) else format(value, style)


def _images(
    summary: EnvironmentSummary | None,
    explanation: EnvironmentExplanation | None,
    reliability: dict[str, Any] | None,
) -> tuple[dict[str, str], list[str]]:
    """The plots that could be drawn, and the reasons for the others."""
    plots = {
        "forest": summary and partial(_figures.draw_forest, summary),
        "reliability": reliability and partial(_figures.draw_reliability, reliability),
        "gaps": explanation and partial(_figures.draw_gaps, explanation.table, explanation.metric),
    }
    images, reasons = {}, []
    for name, draw in plots.items():
        try:
            if draw:
                images[name] = _figures.as_image(draw)
        except Exception as error:
            reasons.append(reason_for(error, f"{name} plot"))
    return images, list(dict.fromkeys(reasons))
