"""What was measured about a cue, and the rule that turns it into a verdict."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from skunderspec._evidence import Gain, paired_gain
from skunderspec._saving import stored
from skunderspec.shortcuts._cue import Cue
from skunderspec.shortcuts._sites import SiteTest, accuracy_on_excess
from skunderspec.shortcuts._weights import balance_classes

MIN_FAILING = 5  # units, for there to be anything to weigh
_PER_CELL = 2.5  # failing units, for a gain to show
_FEW_ROWS = 500  # effective ones, up to which the smoothing is widest

# Reliance: the gap in accuracy between the rows where the cue holds and fails, and the gain.
_MIN_LEAN, _WIDE_GAP, _NEARLY_ALWAYS = 0.05, 0.7, 0.9
_MIN_GAIN, _LEAST_GAIN = 0.015, 0.003

# Sound predictors vary between sites too. In the benchmarks' tables they gain less than this, and
# their log odds ratios have a smaller spread.
_LARGE_GAIN, _MIN_SPREAD, _LARGE_SPREAD = 0.05, 0.7, 0.9
_LEVEL = 0.02
_MIN_LEARNT, _LEARNT_PER_CLASS = 0.15, 0.1  # accuracy beyond a guess's
_MAX_NESTING, _MAX_NESTING_IF_LARGE = 0.15, 0.6
_RECOGNISABLE, _MISLED = 0.5, 0.6

_MAX_LEFT, _MAX_DRIFT = 0.5, 1


class Limit(NamedTuple):
    """One condition. A NaN value was not measured."""

    value: float
    limit: float
    is_upper: bool = False

    @property
    def passed(self) -> bool:
        return bool(self.value <= self.limit if self.is_upper else self.value >= self.limit)


@stored("cue evidence")
@dataclass(frozen=True)
class Evidence:
    """Accuracies are held out, and averaged over the classes."""

    n_classes: int
    n_failing: int  # units
    holds: float = np.nan
    fails: float = np.nan
    holds_error: float = np.nan
    lean_error: float = np.nan  # of holds - fails
    removed_holds: float = np.nan
    removed_fails: float = np.nan
    gain: float = np.nan
    gain_error: float = np.nan
    p_value: float = np.nan
    rank: int = 1  # among the cues, by gain
    spread: float = np.nan
    nesting: float = 0  # how far the cue itself marks the sites
    separation: float = 0  # how well X tells the sites apart
    on_excess: float = np.nan  # the refit's accuracy on the failures that the sites add
    left: float = np.nan  # the share of its tie to the label that is left in the target's rows
    left_error: float = np.nan
    drift: float = np.nan  # of the target's rows, in other directions
    is_entangled: bool = False  # whether it is in a table, or comes after another shortcut

    @property
    def is_removable(self) -> bool:
        return self.n_failing >= MIN_FAILING

    @property
    def n_failing_per_cell(self) -> float:
        """For each class, and each other class that the cue may point to."""
        return self.n_failing / (self.n_classes * (self.n_classes - 1))

    @property
    def may_gain(self) -> bool:
        """Whether the rows are too few to rule out a large gain."""
        # Cross-validation shows none if a held-out row leaves no other like it to learn from.
        if self.n_failing_per_cell < _PER_CELL and self.holds - self.fails >= _WIDE_GAP:
            return True
        is_open = self.gain + 2 * self.gain_error >= _LARGE_GAIN
        return is_open and self.reliance["plain_accuracy"].passed

    @property
    def reliance(self) -> dict[str, Limit]:
        """Does the model lean on the cue?"""
        margin, needed = max(_MIN_LEAN, 2 * self.lean_error), max(_MIN_GAIN, self.gain_error)
        # A wide gap, or plain instability, leaves less for the gain to show.
        if self.holds - self.fails >= _WIDE_GAP or self.is_unstable_by_site:
            needed = _LEAST_GAIN
        return {
            "n_marked": Limit(self.n_failing, MIN_FAILING),
            "plain_accuracy": Limit(self.fails, self.holds - margin, is_upper=True),
            "gain": Limit(self.gain, needed),
            # A model that only guesses leans on nothing, however its luck is spread.
            "holding_accuracy": Limit(self.holds, 1 / self.n_classes + 3 * self.holds_error),
        }

    @property
    def sites(self) -> dict[str, Limit]:
        """Do the sites show that it is unstable?"""
        is_large = self.gain + self.gain_error >= 1.1 * _LARGE_GAIN and self.spread >= _LARGE_SPREAD
        is_recognised = self.separation > _RECOGNISABLE
        # In a table, sites with different kinds of patients differ a little in every predictor.
        if is_large and not (is_recognised and self.is_entangled):
            level = _LEVEL / self.rank  # each further cue is a further chance of a small p-value
        else:
            level = 1e-4 ** (_LARGE_GAIN / np.clip(self.gain, _LEAST_GAIN, _LARGE_GAIN))
        # Noisy labels can be matched only by guessing, which loses elsewhere what it gains there.
        learnt = max(_MIN_LEARNT, (self.n_classes - 1) * _LEARNT_PER_CLASS)
        affordable = self.holds - 1 + (self.n_classes - 1) * self.on_excess - learnt
        return {
            "p_value": Limit(self.p_value, level, is_upper=True),
            "spread": Limit(self.spread, _MIN_SPREAD),
            # If each site has values of its own, its odds ratio compares other things.
            "nesting": Limit(
                self.nesting, _MAX_NESTING_IF_LARGE if is_large else _MAX_NESTING, True
            ),
            "loss": Limit(self.holds - self.removed_holds, affordable, is_upper=True),
            # Sites that hold different kinds of rows each have their own best rule. A model of
            # them all still gets most failing rows right, as one that a shortcut misleads does not.
            "misled": Limit(self.fails, _MISLED if is_recognised else 1, is_upper=True),
        }

    @property
    def target(self) -> dict[str, Limit]:
        """Do the target's rows show it?"""
        # Drift can pass for a weaker tie, and so can a change in how columns go together. Then
        # much must be at stake.
        is_doubtful = self.is_entangled or self.drift > _MAX_DRIFT
        most = float(np.minimum(_MAX_LEFT, 1 - 2.5 * self.left_error))
        return {
            "left": Limit(self.left, most, is_upper=True),
            "stake": Limit(self.gain, _LARGE_GAIN if is_doubtful else 0),
        }

    @property
    def is_leant_on(self) -> bool:
        return _all_pass(self.reliance)

    @property
    def is_unstable_by_site(self) -> bool:
        return _all_pass(self.sites)

    @property
    def differs_by_site(self) -> bool:
        return self.p_value <= _LEVEL

    @property
    def is_reversed(self) -> bool:
        return self.left < -2 * self.left_error

    @property
    def explains_much(self) -> bool:
        return self.shown_by is not None or self.gain - self.gain_error >= _LARGE_GAIN

    @property
    def may_be_unstable(self) -> bool:
        return self.differs_by_site or self.target["left"].passed

    @property
    def shown_by(self) -> str | None:
        """What makes the cue a shortcut: "sites" or "target"."""
        if not self.is_leant_on:
            return None
        return "sites" if self.is_unstable_by_site else "target" if _all_pass(self.target) else None

    @property
    def verdict(self) -> str:
        if self.shown_by:
            return "shortcut"
        # A model that used a cue that never fails would hardly ever be wrong.
        may_decide = not self.is_removable and self.holds >= _NEARLY_ALWAYS
        return "suspect" if self.is_leant_on or may_decide or self.may_gain else "harmless"


def weigh(cue: Cue, plain: np.ndarray, refit: np.ndarray, test: SiteTest | None) -> Evidence:
    """From the held-out margins of the plain model, and of the one without the cue."""
    sample = cue.sample
    holds, fails = (_accuracy(cue, plain, rows) for rows in (cue.holds, cue.fails))
    evidence = Evidence(sample.n_classes, cue.n_failing, holds.mean, fails.mean)
    if not evidence.is_removable:
        return evidence
    gain, smooth = compare(cue, refit, plain), _smoothed(refit, cue)
    evidence = replace(
        evidence,
        holds_error=holds.error,
        lean_error=float(np.hypot(holds.error, fails.error)),
        removed_holds=_accuracy(cue, refit, cue.holds).mean,
        removed_fails=_accuracy(cue, refit, cue.fails).mean,
        gain=gain.mean - _learnt_backwards(cue, smooth),
        gain_error=gain.error,
    )
    if test is None:
        return evidence
    on_excess = min(accuracy_on_excess(test, smooth), evidence.removed_holds)
    return replace(
        evidence,
        p_value=test.p_value,
        spread=test.spread,
        nesting=test.nesting,
        on_excess=on_excess,
    )


def _learnt_backwards(cue: Cue, right: np.ndarray) -> float:
    """The part of the gain that comes from doing better where the cue fails than where it holds.

    A cut of the label's own signal fails by noise, and the refit learns what the cut leaves of
    that signal backwards. A category or a gap leaves nothing.
    """
    if cue.kind != "hidden" and not cue.is_cut:
        return 0.0
    where_holds, where_fails = cue.removed * cue.holds, cue.removed * cue.fails
    on_holding = np.average(right, weights=where_holds + 1e-12)
    surplus = np.average(right, weights=where_fails) - on_holding
    return max(surplus, 0) * where_fails.sum() / (where_holds + where_fails).sum()


def compare(cue: Cue, margins: np.ndarray, others: np.ndarray) -> Gain:
    """How much more accurate one model is than another, where the cue tells nothing."""
    differences = _smoothed(margins, cue) - _smoothed(others, cue)
    return paired_gain(differences, cue.sample.units, cue.removed * cue.is_known)


def _smoothed(margins: np.ndarray, cue: Cue) -> np.ndarray:
    """Right or wrong, with part credit near the boundary: the more, the fewer rows there are.

    A cue may fail in only a few dozen rows, and counting hits alone would double the noise.
    """
    spread = np.sqrt(np.cov(margins, aweights=cue.sample.balanced, ddof=0))
    width = spread / 2 * min(np.sqrt(_FEW_ROWS / cue.removed.sum()), 1)
    return ndtr(margins / (width + 1e-12))


def _accuracy(cue: Cue, margins: np.ndarray, rows: np.ndarray) -> Gain:
    if not rows.any():
        return Gain(np.nan, np.nan, 0)
    sample = cue.sample
    weights = balance_classes(sample.y[rows], sample.weights[rows])
    return paired_gain(1.0 * (margins[rows] > 0), sample.units[rows], weights)


def _all_pass(limits: dict[str, Limit]) -> bool:
    return all(limit.passed for limit in limits.values())
