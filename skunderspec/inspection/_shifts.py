"""How a column's values at one site differ from those at the others, in words."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import kl_div

from skunderspec.inspection._cells import MISSING, Column
from skunderspec.inspection._wording import cell_value, column_title, figure, percent

# A value is quoted only if this many independent rows hold it, so it is nobody's own.
_FEWEST_TO_QUOTE = 10
_RARE, _SOME, _MANY = 0.02, 0.05, 0.25  # shares of rows
_OUT, _FAR_OUT = 0.1, 1  # beyond the other sites' range, as shares of it


class Shift(NamedTuple):
    """``fault`` names what looks like another way of recording, rather than other cases."""

    words: str
    fault: str | None = None  # "gaps", "units", "range", "values", "impossible" or "codes"


class Sample(NamedTuple):
    """A column's sorted codes in some rows, and the number of independent rows among them."""

    codes: np.ndarray
    n_units: float
    n_holding: Callable[[int], float] = lambda code: 0  # how many of those have a value

    def present(self) -> Sample:
        codes = self.codes[np.searchsorted(self.codes, MISSING, "right") :]
        n_units = max(self.n_units * len(codes) / len(self.codes), 1)
        return Sample(codes, n_units, self.n_holding)

    def shares(self, values: np.ndarray | int) -> np.ndarray:
        after, before = (np.searchsorted(self.codes, values, side) for side in ("right", "left"))
        return (after - before) / len(self.codes)


def describe_shift(column: Column, site: Sample, others: Sample, level: float) -> Shift | None:
    """The first fault, or else the plainest difference, that is significant at this level."""
    shifts = [_gaps(site, others, level)]
    here, there = site.present(), others.present()
    if column.kind != "text" and len(here.codes) and len(there.codes):
        if column.kind == "ordered":
            shifts += [each(column, here, there, level) for each in (_units, _stand_in, _location)]
        shifts += [_one_value(column, site, others, level), _new_values(column, here, there, level)]
    found = [shift for shift in shifts if shift is not None]
    if not found:
        return None
    words, fault = max(found, key=lambda shift: shift.fault is not None)
    return Shift(f"{column_title(column.name)} {words}", fault)


def describe_text(column: Column, site: Sample, others: Sample, level: float) -> Shift | None:
    """From the predictions under each side's texts. No word of them is quoted."""
    if _distance(site.codes, others.codes) <= _chance(site, others, level):
        return None
    return Shift(f"{column_title(column.name)} reads differently than elsewhere")


def _gaps(site: Sample, others: Sample, level: float) -> Shift | None:
    here, there = float(site.shares(MISSING)), float(others.shares(MISSING))
    if abs(here - there) <= max(_chance(site, others, level), _MANY):
        return None
    words = "is missing in every row" if here == 1 else f"is missing {_against(here, there)}"
    return Shift(words, "gaps" if here > there else None)


def _units(column: Column, site: Sample, others: Sample, level: float) -> Shift | None:
    """One factor of at least two explains most of the difference."""
    if column.levels.dtype.kind not in "iuf":
        return None
    here, there = (column.levels[sample.codes].astype(float) for sample in (site, others))
    sizes = [np.quantile(np.abs(each), 0.9, method="lower") for each in (here, there)]
    if not (min(sizes) > 0 and 2 * min(sizes) <= max(sizes) < np.inf):
        return None
    factor, before = sizes[0] / sizes[1], _distance(here, there)
    # Rounding keeps equal values equal after the division.
    after = _distance((here / sizes[0]).round(6), (there / sizes[1]).round(6))
    if before <= _chance(site, others, level) or after > before / 2:
        return None
    times = figure(max(factor, 1 / factor)).removesuffix(".0")
    size = "as large as" if factor > 1 else "smaller than"
    return Shift(f"is about {times} times {size} elsewhere, as if in other units", "units")


def _location(column: Column, site: Sample, others: Sample, level: float) -> Shift | None:
    if len(column.levels) <= 2 or _distance(site.codes, others.codes) <= _chance(
        site, others, level
    ):
        return None
    places = np.array([0.1, 0.5, 0.9])
    here, there = (each.codes[(places * len(each.codes)).astype(int)] for each in (site, others))
    (low, median, high), (other_low, other_median, other_high) = (
        [cell_value(value) for value in column.levels[codes]] for codes in (here, there)
    )
    usual, other_usual = _span(low, high), _span(other_low, other_high)
    if median != other_median and (here[0] - there[0]) * (here[2] - there[2]) >= 0:
        words = f"has a median of {median}, against {other_median} elsewhere"
    elif usual != other_usual:
        words = f"is mostly {usual}, against {other_usual} elsewhere"
    else:
        is_higher = site.codes.mean() > others.codes.mean()
        words = f"is {'higher' if is_higher else 'lower'} than elsewhere"
    beyond = _beyond(column, site.codes, others)
    for margin, fault in (_FAR_OUT, "impossible"), (_OUT, "range"):
        if np.mean(beyond > margin) > max(_chance(site, others, level), _MANY):
            return Shift(f"{words}, and often outside the other sites' range", fault)
    return Shift(words)


def _stand_in(column: Column, site: Sample, others: Sample, level: float) -> Shift | None:
    """One value outside the others' range, such as -999, that is written in place of a gap."""
    values = np.unique(site.codes)
    beyond = _beyond(column, values, others)
    shares = site.shares(values) * (beyond > _OUT)
    best = shares.argmax()
    here, there = shares[best], float(others.shares(values[best]))
    # Chernoff's bound, which for a rare value is far tighter than that for any share.
    pooled = (here * site.n_units + there * others.n_units) / (site.n_units + others.n_units)
    surprise = site.n_units * kl_div(here, pooled) + others.n_units * kl_div(there, pooled)
    if here < max(_SOME, shares.sum() / 2) or surprise < np.log(len(values) / level):
        return None
    words = f"is {_quoted(column, values[best], site)} {_against(here, there)}"
    return Shift(words, "impossible" if beyond[best] > _FAR_OUT else "values")


def _beyond(column: Column, codes: np.ndarray, others: Sample) -> np.ndarray:
    """How far the values lie outside the others' range, as a share of it."""
    if column.levels.dtype.kind not in "iuf":
        return np.zeros(len(codes))  # some site has to be the latest
    ends = (np.array([0.001, 0.999]) * len(others.codes)).astype(int)
    low, high = column.levels[others.codes[ends]].astype(float)
    values = column.levels[codes].astype(float)
    with np.errstate(divide="ignore", invalid="ignore"):
        beyond = np.maximum(low - values, values - high) / (high - low)
    # A cholesterol of 0 is far from 100 to 500.
    return np.where((values == 0) & (low > 0), np.inf, beyond)


def _quoted(column: Column, code: int, site: Sample) -> str:
    can_quote = site.n_holding(code) >= _FEWEST_TO_QUOTE
    return cell_value(column.levels[code]) if can_quote else "one value"


def _one_value(column: Column, site: Sample, others: Sample, level: float) -> Shift | None:
    """A category that is more common, a new spelling, or a number that stands in for a gap."""
    values = np.unique(site.present().codes)
    here, there = site.shares(values), others.shares(values)
    chance = _chance(site, others, level / len(values))
    recorded = others.present().shares(values)  # a value is not rare because others have gaps
    is_foreign = (recorded < _RARE) & (here - there > max(chance, _MANY))
    best = np.argmax(here - there + is_foreign)
    is_fault = is_foreign[best] or (here[best] == 1 and recorded[best] < 1 - _MANY)
    is_measurement = column.kind == "ordered" and len(column.levels) > 2
    if here[best] - there[best] <= chance or (is_measurement and not is_fault):
        return None
    value = _quoted(column, values[best], site)
    fault = "codes" if column.kind == "category" and not there[best] else "values"
    return Shift(f"is {value} {_against(here[best], there[best])}", fault if is_fault else None)


def _new_values(column: Column, site: Sample, others: Sample, level: float) -> Shift | None:
    """Many new spellings, of which none is common."""
    if column.kind != "category":
        return None
    share = np.mean(others.shares(site.codes) == 0)
    # The share of values seen once is how often the others would meet a new one themselves.
    _, counts = np.unique(others.codes, return_counts=True)
    usual = np.mean(counts <= len(others.codes) / others.n_units) * len(counts) / others.n_units
    if share - usual <= max(_chance(site, others, level), _MANY):
        return None
    return Shift(f"has values that no other site has, in {_rows(share)}", "codes")


def _distance(first: np.ndarray, second: np.ndarray) -> float:
    """The Kolmogorov-Smirnov statistic of two sorted samples."""
    gaps = [
        np.searchsorted(first, first, side) / len(first)
        - np.searchsorted(second, first, side) / len(second)
        for side in ("left", "right")
    ]
    return float(np.abs(gaps).max())


def _chance(site: Sample, others: Sample, level: float) -> float:
    """The difference in a share, or in any quantile's rank, that equal sites rarely exceed."""
    return np.sqrt(np.log(2 / level) / 2 * (1 / site.n_units + 1 / others.n_units))


def _span(low: str, high: str) -> str:
    return low if low == high else f"{low} to {high}"


def _against(here: float, there: float) -> str:
    return f"in {_rows(here)}, against {percent(there)} elsewhere"


def _rows(share: float) -> str:
    return (
        "no row" if share == 0 else "every row" if share == 1 else f"{percent(share)} of the rows"
    )
