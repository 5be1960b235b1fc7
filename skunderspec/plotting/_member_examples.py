"""The images or texts that show what each member of an ensemble has learnt."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from skunderspec._rows import count_rows
from skunderspec.plotting import _canvas
from skunderspec.plotting._pictures import as_picture

_MAX_PANELS = 240
_LINE_WIDTH, _N_LINES = 40, 4


class MemberExampleDisplay:
    """For each member and class, rows that the member assigns to it, whatever the others say.

    What the rows of one line share is that member's cue. This shows it where the features have
    no names, as in an embedding.

    Parameters
    ----------
    examples : dict of str to sequence
        A caption for each line, and its images or texts. An image has the shape (height, width),
        with or without channels first or last.

    Attributes
    ----------
    ax_ : ndarray of Axes, of shape (n_lines, n_rows)
        One for each image or text.
    figure_ : Figure
        The figure that holds them.

    Examples
    --------
    >>> from skunderspec.plotting import MemberExampleDisplay
    >>> examples = {"member 0: good": ["A fine novel."], "member 0: bad": ["A fine radio."]}
    >>> MemberExampleDisplay(examples).plot().ax_[1, 0].texts[0].get_text()
    'A fine radio.'
    """

    def __init__(self, examples: Mapping[str, Sequence[Any]]) -> None:
        self.examples = examples

    @classmethod
    def from_diagnosis(
        cls,
        report: Any,
        items: Any,
        *,
        members: Sequence[int] | None = None,
        n_rows: int = 4,
        ax: Any = None,
    ) -> Self:
        """Draw the rows that :meth:`~skunderspec.diversity.Diagnosis.top_rows` names.

        Parameters
        ----------
        report : Diagnosis
            From an ensemble's ``diagnose``.
        items : sequence of images or of str
            One for each row of the ``X_unlabeled`` given to ``diagnose``, in the same order. Only
            those that are drawn are read.
        members : sequence of int, default=None
            By default those that the diagnosis counts as distinct, or all if there is only one.
        n_rows : int, default=4
            How many to draw for each member and class, up to 12.
        ax : array-like of Axes, default=None
            One for each image or text. By default a new figure.

        Returns
        -------
        MemberExampleDisplay
        """
        positions = _canvas.require(report, "top_rows", "a Diagnosis")(n_rows)
        if not positions.size:
            raise ValueError("This report was saved without rows to show. Call diagnose again.")
        if count_rows(items) != len(report.judged):
            raise ValueError(
                f"items has {count_rows(items)} entries, but X_unlabeled had {len(report.judged)} "
                "rows. Pass an image or a text for each of them, in the same order."
            )
        if members is None:
            members = report.rivals if report.degree > 1 else range(len(positions))
        if not set(members) <= set(range(len(positions))):
            raise ValueError(f"members must be from 0 to {len(positions) - 1}; got {members}.")
        by_position = getattr(items, "iloc", items)
        examples = {
            f"member {member}\nsays {label}": [by_position[row] for row in rows.tolist()]
            for member in members
            for label, rows in zip(report.classes, positions[member], strict=True)
        }
        return cls(examples).plot(ax=ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw the images or texts.

        Parameters
        ----------
        ax : array-like of Axes, default=None
            One for each image or text. By default a new figure.

        Returns
        -------
        MemberExampleDisplay
            This display.
        """
        lines = list(self.examples.values())
        n_columns = max(map(len, lines), default=0)
        if not 0 < len(lines) * n_columns <= _MAX_PANELS:
            raise ValueError(
                f"There are {len(lines) * n_columns} examples, and from 1 to {_MAX_PANELS} can be "
                "drawn. Name fewer members, or lower n_rows."
            )
        has_text = any(isinstance(item, str) for line in lines for item in line)
        size = (2.4, 0.7) if has_text else (1.1, 1.0)
        axes = _canvas.panel_grid(ax, len(lines) * n_columns, n_columns, size)
        self.ax_, self.figure_ = axes.reshape(len(lines), n_columns), axes[0].figure
        for panels, caption, items in zip(self.ax_, self.examples, lines, strict=True):
            for panel, item in zip(panels, items, strict=False):
                _draw(panel, item)
            for panel in panels:
                panel.set(xticks=[], yticks=[])
                panel.spines[:].set_color("0.85")
            panels[0].set_ylabel(caption, rotation=0, ha="right", va="center", **_canvas.AS_TYPED)
        return self


def _draw(panel: Any, item: Any) -> None:
    if isinstance(item, str):
        text = textwrap.fill(item[: 4 * _LINE_WIDTH * _N_LINES], _LINE_WIDTH, max_lines=_N_LINES)
        panel.text(0.03, 0.5, text, size=7, va="center", clip_on=True, **_canvas.AS_TYPED)
    else:
        # A torch Dataset's item may be (image, label).
        image = item[0] if isinstance(item, tuple) and np.ndim(item[-1]) == 0 else item
        panel.imshow(as_picture(image), cmap="gray", interpolation="nearest")
