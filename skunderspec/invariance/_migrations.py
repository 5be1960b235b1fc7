"""From the saved state of earlier releases to today's."""

from typing import Any

import pandas as pd

from skunderspec.invariance._automatic import EVIDENCE_COLUMNS
from skunderspec.invariance._clove import Remedy


def migrate_clove(state: dict[str, Any], version: int) -> None:
    """Format 2 kept the trials as records. It could not tell label noise from a shortcut."""
    if "penalty_weight_" not in state:  # it was never fitted
        return
    records, removed = state.pop("_evidence", None), bool(state["shortcut_found_"])
    balanced = state.pop("_balanced", False)
    state["_remedy"] = Remedy(state["penalty_weight_"], balanced, refit=removed)
    state["outcome_"] = "removed" if removed else None
    state["evidence_"] = state["checks_"] = None
    if records is not None:
        state["evidence_"] = pd.DataFrame(records, columns=EVIDENCE_COLUMNS).set_index("model")
