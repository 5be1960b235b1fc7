"""Names, numbers and lists as they stand in a sentence."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Integral, Real
from shutil import get_terminal_size
from typing import Any

import numpy as np

from skunderspec.metrics._summary import as_text

_LONGEST_VALUE, _LONGEST_LINE = 30, 100


def printable(name: Any) -> str:
    """A line break or a terminal's escape code is spelled out."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(name))


def line_width() -> int:
    return max(min(get_terminal_size((_LONGEST_LINE, 0)).columns, _LONGEST_LINE), 40)


def site_titles(names: Iterable[Any]) -> list[str]:
    """A bare number would not read as a name."""
    names = list(names)
    texts = zip(names, map(printable, as_text(names)), strict=True)
    return [f"site {text}" if isinstance(name, Real) else text for name, text in texts]


def column_title(name: Any) -> str:
    return f"column {name}" if isinstance(name, Integral) else printable(name)


def listed(items: Iterable[str], limit: int = 5) -> str:
    """ "A, B and C", or "A, B and 7 more"."""
    shown = list(items)
    if len(shown) > limit + 1:
        shown[limit:] = [f"{len(shown) - limit} more"]
    return " and ".join([", ".join(shown[:-1]), shown[-1]] if len(shown) > 1 else shown)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float) -> str:
    """Never rounded to none or to all."""
    if 0 < share < 0.005:
        return "under 1%"
    return "over 99%" if 0.995 <= share < 1 else f"{share:.0%}"


def percent_range(low: float, high: float) -> str:
    """Rounded outwards."""
    return f"{np.floor(100 * low):z.0f}% to {np.ceil(100 * high):z.0f}%"


def figure(value: float, digits: int = 2) -> str:
    """At least this many significant digits, and no exponent in the usual range."""
    if value == 0 or not 1e-4 <= abs(value) < 1e9:
        return f"{value:z.{digits}g}"
    return f"{value:,.{max(digits - 1 - int(np.floor(np.log10(abs(value)))), 0)}f}"


def cell_value(value: Any) -> str:
    if isinstance(value, np.datetime64):
        return str(value.astype("datetime64[D]"))
    if isinstance(value, float | np.floating):
        return f"{value:,.0f}" if 999.5 <= abs(float(value)) < 1e9 else f"{value:z.3g}"
    text = printable(value)
    text = text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
    return f'"{text}"' if isinstance(value, str) else text
