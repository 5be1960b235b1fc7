"""The cues that a model leans on, and the images or texts that show one of them."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from skunderspec._parameters import check_parameter, integer
from skunderspec._rows import count_rows
from skunderspec.plotting import _canvas
from skunderspec.plotting._pictures import as_picture

_COLOURS = {"shortcut": _canvas.ALERT, "suspect": "C1", "harmless": "0.5"}
_WIDTH = 9.0  # inches
_MAX_CLASSES, _MAX_VALUES = 6, 4


class ShortcutDisplay:
    """How far a model leans on each cue that :func:`~skunderspec.shortcuts.find_shortcuts` found.

    For each cue it draws the held-out accuracy where the cue holds and where it fails, the gain
    from removing it with two standard errors, and its agreement with the label at each site.
    Given the rows' images or texts, it also shows one cue's clearest rows, with a line for each
    class and a column for each value of the cue. What a column has in common is the cue.

    Parameters
    ----------
    report : ShortcutReport
        The cues to draw.
    items : sequence of images or of str, default=None
        One for each row of the search's ``X``, in the same order. Only those that are drawn are
        read. An image has the shape (height, width), with or without channels first or last.
    cue : int or str, default=0
        The cue whose rows are shown, by position or name. Of many classes or values, the 6 and the
        4 most common are drawn.
    n_rows : int, default=4
        How many images or texts to draw for each class and value, up to 12.

    Attributes
    ----------
    ax_ : ndarray of Axes
        The panels of accuracy and of gain, and that of the sites if there were any.
    example_ax_ : ndarray of Axes, of shape (n_classes, n_values)
        The panels of images or texts. It is empty without ``items``.
    figure_ : Figure
        The figure that holds them.

    Examples
    --------
    >>> import numpy as np
    >>> import pandas as pd
    >>> from skunderspec.plotting import ShortcutDisplay
    >>> from skunderspec.shortcuts import find_shortcuts
    >>> rng = np.random.default_rng(0)
    >>> y = rng.random(1000) < 0.5
    >>> X = pd.DataFrame({"age": rng.normal(y), "scanned": y ^ (rng.random(1000) < 0.1)})
    >>> display = ShortcutDisplay.from_report(find_shortcuts(X, y, random_state=0))
    >>> [panel.get_xlabel() for panel in display.ax_]
    ['Held-out accuracy', 'Gain from removing it']
    """

    def __init__(
        self, report: Any, *, items: Any = None, cue: int | str = 0, n_rows: int = 4
    ) -> None:
        self.report = report
        self.items = items
        self.cue = cue
        self.n_rows = n_rows

    @classmethod
    def from_report(
        cls, report: Any, items: Any = None, *, cue: int | str = 0, n_rows: int = 4, ax: Any = None
    ) -> Self:
        """Draw a report.

        Parameters
        ----------
        report : ShortcutReport
            From ``find_shortcuts``, or a fitted ``ReweightedClassifier``'s ``shortcuts_``.
        items : sequence of images or of str, default=None
            One for each row of the search's ``X``, in the same order.
        cue : int or str, default=0
            The cue whose images or texts are shown.
        n_rows : int, default=4
            How many to draw for each class and value of that cue.
        ax : array-like of Axes, default=None
            As for :meth:`plot`.

        Returns
        -------
        ShortcutDisplay
        """
        return cls(report, items=items, cue=cue, n_rows=n_rows).plot(ax=ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw the cues, and below them the images or texts.

        Parameters
        ----------
        ax : array-like of Axes, default=None
            One for each panel of ``ax_``, and then of ``example_ax_``. By default a new figure.

        Returns
        -------
        ShortcutDisplay
            This display.
        """
        if not hasattr(self.report, "by_environment"):
            raise TypeError(
                f"report must be a ShortcutReport; got a {type(self.report).__name__}. Pass what "
                "find_shortcuts returns, or a ReweightedClassifier's shortcuts_."
            )
        table = self.report.table
        labels = [_label(cue) for cue in table.itertuples()]
        cells = self._examples() if self.items is not None and len(table) else None
        shape = (0, 0) if cells is None else cells.index.levshape
        n_panels = 2 if self.report.environments is None else 3
        if ax is None:
            axes = _new_axes(n_panels, labels, cells)
        else:
            axes = _canvas.panel_grid(ax, n_panels + shape[0] * shape[1], 1, (0, 0))
        self.ax_, self.example_ax_ = axes[:n_panels], axes[n_panels:].reshape(shape)
        self.figure_ = axes[0].get_figure().figure

        _draw_accuracies(self.ax_[0], table)
        _draw_gains(self.ax_[1], table)
        if n_panels == 3:
            _draw_sites(self.ax_[2], self.report, table)
        for panel in self.ax_:
            panel.set(ylim=(max(len(table), 1) - 0.5, -0.5), yticks=[])
            panel.xaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
            panel.spines[["top", "right", "left"]].set_visible(False)
            for line in range(0, len(table), 2):
                panel.axhspan(line - 0.5, line + 0.5, color="0.96", zorder=0)
        self.ax_[0].set_yticks(range(len(table)), labels, size=9, **_canvas.AS_TYPED)
        self.ax_[0].tick_params(axis="y", length=0)
        if cells is not None:
            _draw_examples(self.example_ax_, cells, self.n_rows)
        return self

    def _examples(self) -> pd.DataFrame:
        """The report's cells that are drawn, each with its items."""
        check_parameter("n_rows", self.n_rows, integer(1, 12))
        if count_rows(self.items) != len(self.report.values):
            raise ValueError(
                f"items has {count_rows(self.items):,} entries, but the search had "
                f"{len(self.report.values):,} rows. Pass an image or a text for each, in order."
            )
        cells = self.report.cells(self.cue)
        kept = _most_common(cells, "class", _MAX_CLASSES), _most_common(cells, "value", _MAX_VALUES)
        cells = cells.reindex(pd.MultiIndex.from_product(kept))
        by_position = getattr(self.items, "iloc", self.items)
        chosen = (
            self.report.top_rows(self.cue, self.n_rows, value=value, label=label)
            for label, value in cells.index
        )
        items = [[by_position[row] for row in rows.tolist()] for rows in chosen]
        name = self.cue if isinstance(self.cue, str) else self.report.table["name"].iloc[self.cue]
        values = [value if name in value else f"{name}: {value}" for value in kept[1]]
        cells.index = pd.MultiIndex.from_product([kept[0], values])
        return cells.assign(items=pd.Series(items, index=cells.index, dtype=object))


def _most_common(cells: pd.DataFrame, level: str, count: int) -> pd.Index:
    totals = cells["rows"].groupby(level=level, sort=False).sum()
    return totals.index[totals.index.isin(totals.nlargest(count).index)]


def _label(cue: Any) -> str:
    words = cue.description if cue.name in cue.description else cue.name
    return f"{textwrap.fill(words, 34)}\nagrees in {cue.agreement:.0%} of rows"


def _new_axes(n_panels: int, labels: list[str], cells: pd.DataFrame | None) -> np.ndarray:
    n_lines = max((label.count("\n") + 1 for label in labels), default=2)
    heights = [0.95 + (0.15 + 0.16 * n_lines) * max(len(labels), 1)]
    if cells is not None:
        n_classes, n_values = cells.index.levshape
        n_items = max(map(len, cells["items"]))
        has_text = any(isinstance(item, str) for items in cells["items"] for item in items)
        image_side = min((_WIDTH - 1.3) / (n_values * n_items), 1.5)
        heights.append(0.4 + n_classes * (0.3 + (0.42 * n_items if has_text else image_side)))
    figure = _canvas.pyplot().figure(figsize=(_WIDTH, sum(heights)), layout="constrained")
    # Subfigures keep the cues' long labels from narrowing the examples.
    parts = [figure] if cells is None else figure.subfigures(2, height_ratios=heights)
    axes = [*parts[0].subplots(1, n_panels, width_ratios=[3, 2.2, 2.2][:n_panels])]
    if cells is not None:
        axes += [*parts[1].subplots(n_classes, n_values, squeeze=False).flat]
    return np.array(axes)


def _draw_accuracies(ax: Any, table: pd.DataFrame) -> None:
    lines, colours = np.arange(len(table)), table["verdict"].map(_COLOURS).tolist()
    ax.hlines(lines, table["accuracy_fails"], table["accuracy_holds"], colors=colours, zorder=1)
    ax.scatter(table["accuracy_fails"], lines, 60, "white", edgecolors=colours, linewidths=1.5)
    ax.scatter(table["accuracy_holds"], lines, 45, colours, linewidths=0)
    keys = [
        (ax.plot([], [], "o", color="0.3", markerfacecolor=face)[0], f"where it {word}")
        for face, word in (("white", "fails"), ("0.3", "holds"))
    ]
    options = {"ncols": 2, "frameon": False, "borderaxespad": 0, "handletextpad": 0}
    _canvas.add_legend(ax, keys, loc="lower center", bbox_to_anchor=(0.5, 1), **options)
    ax.set(xlim=(-0.04, 1.04), xticks=[0, 0.5, 1], xlabel="Held-out accuracy")
    if table.empty:
        ax.text(0.5, 0, "No cue was found.", ha="center", va="center")


def _draw_gains(ax: Any, table: pd.DataFrame) -> None:
    ax.axvline(0, **_canvas.GUIDE_LINE)
    for line, cue in enumerate(table.itertuples()):
        colour = _COLOURS[cue.verdict]
        if np.isnan(cue.gain):
            ax.text(
                0.5,
                line,
                "hardly ever fails",
                transform=ax.get_yaxis_transform(),
                ha="center",
                va="center",
                size=8,
                backgroundcolor="white",
            )
        else:
            ax.errorbar(cue.gain, line, xerr=2 * cue.gain_error, fmt="s", ms=5, color=colour)
        weight = "normal" if cue.verdict == "harmless" else "bold"
        place = {"xycoords": ax.get_yaxis_transform(), "textcoords": "offset points"}
        ax.annotate(
            cue.verdict, (1, line), (4, 0), va="center", color=colour, weight=weight, **place
        )
    low, high = ax.get_xlim()
    ax.set(xlim=(min(low, -0.02), max(high, 0.05)), xlabel="Gain from removing it")
    ax.locator_params(axis="x", nbins=4, steps=[1, 2, 5, 10])


def _draw_sites(ax: Any, report: Any, table: pd.DataFrame) -> None:
    for line, verdict in enumerate(table["verdict"]):
        sites = report.by_environment(line)
        # Spread over the line's height, so that sites which agree do not hide each other.
        offsets = np.linspace(-0.3, 0.3, len(sites) + 2)[1:-1]
        sizes = 6 + 30 * sites["rows"] / max(sites["rows"].max(), 1) / len(sites) ** 0.25
        ax.scatter(sites["agreement"], line + offsets, sizes, _COLOURS[verdict], alpha=0.75, lw=0)
    ax.set_xlabel("Agreement at each site")
    ax.locator_params(axis="x", nbins=4, steps=[1, 2, 5, 10])


def _draw_examples(axes: np.ndarray, cells: pd.DataFrame, n_rows: int) -> None:
    n_items = min(n_rows, max(map(len, cells["items"])))
    for panel, cell in zip(axes.flat, cells.itertuples(), strict=True):
        panel.set(xticks=[], yticks=[])
        panel.spines[:].set_color("0.85" if cell.holds else _canvas.ALERT)
        accuracy = "" if np.isnan(cell.accuracy) else f", {cell.accuracy:.0%} correct"
        caption = f"{'holds' if cell.holds else 'fails'}: {cell.rows:,} rows{accuracy}"
        panel.set_xlabel(caption, size=8, labelpad=2, color="0.3" if cell.holds else _canvas.ALERT)
        _draw_items(panel, cell.items, n_items, width=135 // axes.shape[1])
    classes, values = (_canvas.as_text(cells.index.unique(level)) for level in (0, 1))
    for panel, value in zip(axes[0], values, strict=True):
        panel.set_title(textwrap.fill(value, 90 // len(values)), size=10, **_canvas.AS_TYPED)
    for panel, label in zip(axes[:, 0], classes, strict=True):
        label = textwrap.fill(f"class {label}", 14)
        panel.set_ylabel(label, rotation=0, ha="right", va="center", **_canvas.AS_TYPED)


def _draw_items(panel: Any, items: Sequence[Any], n_places: int, width: int) -> None:
    for place, item in enumerate(items):
        if isinstance(item, str):
            text = textwrap.fill(" ".join(item[: 12 * width].split()), width, max_lines=3)
            height = 1 - (place + 0.5) / n_places
            panel.text(0.015, height, text, size=7, va="center", clip_on=True, **_canvas.AS_TYPED)
            if place:
                panel.axhline(1 - place / n_places, color="0.92", linewidth=0.8)
            panel.set(xlim=(0, 1), ylim=(0, 1))
            continue
        # A torch Dataset's item may be (image, label).
        image = item[0] if isinstance(item, tuple) and np.ndim(item[-1]) == 0 else item
        inset = panel.inset_axes(((place + 0.03) / n_places, 0.04, 0.94 / n_places, 0.92))
        inset.imshow(as_picture(image), cmap="gray", interpolation="nearest")
        inset.set_axis_off()
