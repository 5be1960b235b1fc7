"""Today's layout for the state in older files."""

from typing import Any


def migrate_ensemble(state: dict[str, Any], version: int) -> None:
    if (fit := state.get("_fit")) is None:
        return
    if (schedule := fit["schedule"]) is not None:
        fit["schedule"] = {
            "_skunderspec_kind": "training plan",
            "batch_size": schedule["batch_size"],
            "max_iter": schedule["steps"],
            "learning_rate_init": schedule["learning_rate"],
            "alpha": schedule["alpha"],
        }
