"""Older saved states of the classifier, given today's layout."""

from typing import Any


def migrate(state: dict[str, Any], version: int) -> None:
    """Before format 3 there was no report, and the default model took its input as it came."""
    if "estimator_" in state:
        state.update(shortcuts_=None, removed_=None, _inputs=None)
