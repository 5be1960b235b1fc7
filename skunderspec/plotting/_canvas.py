"""Figures, legends and colours that the displays share, and the only import of matplotlib."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from skunderspec.metrics._summary import as_text

# For text that holds users' names, so that "$" starts no formula.
AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}
GUIDE_LINE: dict[str, Any] = {"color": "0.45", "linestyle": "--", "linewidth": 0.9, "zorder": 1}
ALERT = "C3"


def pyplot() -> Any:
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError(
            "Plotting needs matplotlib, which is in the plot extra: pip install 'skunderspec[plot]'"
        ) from error
    return plt


def single_axes(ax: Any, size: tuple[float, float]) -> Any:
    return pyplot().subplots(figsize=size, layout="constrained")[1] if ax is None else ax


def panel_grid(
    ax: Any, n_panels: int, n_columns: int, panel_size: tuple[float, float], **options: Any
) -> np.ndarray:
    """``n_panels`` axes in a flat array: the caller's, or those of a new figure."""
    if ax is not None:
        axes = np.ravel(ax)
        if len(axes) != n_panels:
            raise ValueError(f"ax must hold {n_panels} axes, one per panel; got {len(axes)}.")
        return axes
    n_columns = min(n_columns, n_panels)
    n_rows = math.ceil(n_panels / n_columns)
    size = (n_columns * panel_size[0] + 0.8, n_rows * panel_size[1] + 0.7)
    figure = pyplot().figure(figsize=size, layout="constrained")
    return np.array(
        [figure.add_subplot(n_rows, n_columns, i + 1, **options) for i in range(n_panels)]
    )


def grid_columns(n_panels: int) -> int:
    """For a grid that is wider than high, with a last row that is nearly full."""
    n_rows = math.ceil(n_panels / min(math.ceil(math.sqrt(1.6 * n_panels)), 10))
    return math.ceil(n_panels / n_rows)


def add_legend(owner: Any, entries: Sequence[tuple[Any, str]], **options: Any) -> None:
    """Explicit entries, since matplotlib hides the artists whose label starts with "_"."""
    legend = owner.legend(*zip(*entries, strict=True), fontsize="small", **options)
    for text in [*legend.get_texts(), legend.get_title()]:
        text.set(**AS_TYPED)


def open_frame(ax: Any) -> None:
    ax.spines[["top", "right"]].set_visible(False)


def series_style(position: int) -> dict[str, str]:
    """A colour and a marker, which together tell 50 series apart."""
    return {"color": f"C{position % 10}", "marker": "osD^v"[position // 10 % 5]}


def fitting_size(text: str, inches: float) -> float:
    """A font size at which the text fits, since names are never cut or wrapped."""
    return float(np.clip(125 * inches / len(text), 5, 9))


def check_names(names: Sequence[Any] | None, count: int, name: str, default: str) -> list[str]:
    """``count`` names as text, made from the format ``default`` if there are none."""
    if names is None:
        return [default.format(position) for position in range(count)]
    if len(names) != count:
        raise ValueError(f"{name} must hold {count} names; got {len(names)}.")
    return as_text(names)


def require(estimator: Any, method: str, expected: str) -> Any:
    """The estimator's method or attribute of that name."""
    if not hasattr(estimator, method):
        raise TypeError(
            f"This plot needs {expected}, but {type(estimator).__name__} has no {method}. "
            "From a Pipeline pass pipeline[-1], with any X as pipeline[:-1].transform(X)."
        )
    return getattr(estimator, method)
