"""What every held-out decision shares. Each keeps its own statistic.

Evidence is counted in *units*: a patient with many rows is one unit, and so are the near copies of
a row. A fold never splits a unit, a standard error counts units, and the scale of the weights
changes nothing. Each decision lists what it asked of the evidence as a table of checks.
"""

from skunderspec._evidence._checks import Check, checks_table
from skunderspec._evidence._dependence import shared_error
from skunderspec._evidence._folds import assign_folds, sample_rows, split_folds
from skunderspec._evidence._gain import Gain, count_evidence, evidence_weights, paired_gain
from skunderspec._evidence._units import find_units, merge_units

__all__ = [
    "Check",
    "Gain",
    "assign_folds",
    "checks_table",
    "count_evidence",
    "evidence_weights",
    "find_units",
    "merge_units",
    "paired_gain",
    "sample_rows",
    "shared_error",
    "split_folds",
]
