"""The record of a decision: what it asked of the evidence, and the answers."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self

import pandas as pd

from skunderspec._saving import stored


@stored("check")
@dataclass(frozen=True)
class Check:
    """One condition. ``subject`` is the model or cue that it concerns, if there are several."""

    name: str
    value: float = math.nan
    bound: str = ""
    outcome: Literal["passed", "failed", "not reached"] = "not reached"
    subject: str = ""

    @classmethod
    def at_least(cls, name: str, value: float, bound: float, subject: str = "") -> Self:
        outcome: Literal["passed", "failed"] = "passed" if value >= bound else "failed"
        return cls(name, float(value), f"at least {bound:.3g}", outcome, subject)

    @classmethod
    def at_most(cls, name: str, value: float, bound: float, subject: str = "") -> Self:
        outcome: Literal["passed", "failed"] = "passed" if value <= bound else "failed"
        return cls(name, float(value), f"at most {bound:.3g}", outcome, subject)

    @classmethod
    def not_reached(cls, name: str, subject: str = "") -> Self:
        return cls(name, subject=subject)

    @property
    def passed(self) -> bool:
        return self.outcome == "passed"


def checks_table(checks: Iterable[Check]) -> pd.DataFrame:
    """A row for each check, in the order in which they were made."""
    rows = [(c.subject, c.name, c.value, c.bound, c.outcome) for c in checks]
    return pd.DataFrame(rows, columns=["subject", "check", "value", "needed", "outcome"])
