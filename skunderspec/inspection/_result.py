"""The result of an audit, and the three ways in which it shows."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from textwrap import fill
from typing import Any

import pandas as pd

from skunderspec._saving import Saved
from skunderspec.inspection._explain import EnvironmentExplanation
from skunderspec.inspection._findings import Finding
from skunderspec.inspection._page import render
from skunderspec.inspection._wording import line_width
from skunderspec.metrics import EnvironmentSummary
from skunderspec.thresholds import RobustThreshold


@dataclass(frozen=True, eq=False, repr=False)
class Audit(Saved):
    """What :func:`audit` returns. It prints its findings, and shows in a notebook as the page.

    It holds neither the model nor any row. A part that was not computed is None.

    Attributes
    ----------
    bad_sites : list
        The sites at which the model falls short, the worst first.
    summary : EnvironmentSummary or None
        The report of each site, and the forecast.
    explanation : EnvironmentExplanation or None
        As from :func:`explain_environments`, but the bad sites are not among the others, provided
        that two sites remain.
    recalibration : DataFrame or None
        The ``table`` of :func:`~skunderspec.calibration.compare_calibrators`.
    threshold : RobustThreshold or None
        From :func:`~skunderspec.thresholds.robust_threshold`.
    shortcuts : DataFrame or None
        The ``table`` of :func:`~skunderspec.shortcuts.find_shortcuts`, in which the accuracies
        are the audited model's own. ``reliance`` is the accuracy that it loses when a cue is made
        to fail rather than hold, and a cue that it is not shown to lean on is "harmless". ``gain``
        is that of a retrained copy, and ``reliance`` is NaN where the copy had cleared the cue.
    not_computed : dict
        The reason for each part that is missing.
    cautions : list of str
        What limits the figures, such as sites with very few events.
    """

    bad_sites: list[Any]
    summary: EnvironmentSummary | None
    explanation: EnvironmentExplanation | None
    recalibration: pd.DataFrame | None
    threshold: RobustThreshold | None
    shortcuts: pd.DataFrame | None
    not_computed: dict[str, str]
    cautions: list[str]
    _subject: str
    _findings: list[Finding]
    _shortfalls: list[tuple[int, str]]  # a site's position and the measure, the largest first
    _reliability: dict[str, Any] | None  # the arguments of a ReliabilityDisplay

    @property
    def findings(self) -> list[str]:
        """The findings in plain sentences, ordered by how much they matter."""
        return [str(finding) for finding in self._findings]

    @property
    def problems(self) -> list[str]:
        """Those of the findings that call for action. They come first."""
        return [str(finding) for finding in self._findings if finding.is_problem]

    def to_html(
        self, path: str | os.PathLike | None = None, *, title: str = "Model audit"
    ) -> str | None:
        """Make the page: one HTML file with no scripts and no outside resources.

        Parameters
        ----------
        path : str or path, default=None
            The file to write. By default the page is returned.
        title : str, default="Model audit"
            The page's heading.

        Returns
        -------
        str or None
            The page, unless it was written to ``path``.
        """
        page = render(self, title, is_whole_page=True)
        if path is None:
            return page
        Path(path).write_text(page, encoding="utf-8")
        return None

    def _repr_html_(self) -> str | None:
        try:
            # A notebook would typeset a name between two "$".
            return render(self, "Model audit", is_whole_page=False).replace("$", "<span>$</span>")
        except ImportError:
            return None  # the notebook shows the text

    def __repr__(self) -> str:
        width = line_width()
        lines = [fill(f"Audit of {self._subject}", width)]
        for finding in self._findings:
            mark = "! " if finding.is_problem else "- "
            lines.append(fill(str(finding), width, initial_indent=mark, subsequent_indent="  "))
        return "\n".join(lines)
