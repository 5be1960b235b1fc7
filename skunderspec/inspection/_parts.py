"""Running the parts of an audit, so that one that fails leaves the others standing."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from skunderspec._warn import warn
from skunderspec.exceptions import EnvironmentWarning, MissingGroupsWarning

Result = TypeVar("Result")
_PACKAGE = str(Path(__file__).parents[1])


class Parts:
    """Keeps why each part could not be computed, and what the others had to say about the sites."""

    def __init__(self, progress: tqdm) -> None:
        self.progress = progress
        self.not_computed: dict[str, str] = {}
        self.cautions: list[str] = []
        self._seen: set[str] = set()

    def run(self, name: str, compute: Callable[[], Result]) -> Result | None:
        self.progress.set_description(name)
        result = failure = None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", EnvironmentWarning)
            warnings.simplefilter("ignore", MissingGroupsWarning)  # of the model's copies
            # A column in other units causes this, and the advice to pass probabilities is moot.
            warnings.filterwarnings("ignore", "The probability is 0 or 1 in")
            warnings.filterwarnings("ignore", "The threshold .* decides nothing")  # a finding
            try:
                result = compute()
            except Exception as error:
                failure = error
        for each in caught:
            if (message := str(each.message)) in self._seen:
                continue
            self._seen.add(message)
            if issubclass(each.category, EnvironmentWarning):
                self.cautions.append(message)
            else:
                warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
        if failure is not None:
            self.not_computed[name] = reason_for(failure, name)
        self.progress.update()
        return result


def reason_for(error: Exception, part: str) -> str:
    """Another library's message may quote a patient's cells, so it stays out of the page."""
    is_own = traceback.extract_tb(error.__traceback__)[-1].filename.startswith(_PACKAGE)
    is_refusal = isinstance(error, ValueError | TypeError) and error.__cause__ is None
    if isinstance(error, ImportError) or (is_own and is_refusal):
        return str(error)
    warn(f"The audit goes on without the part {part!r}. {type(error).__name__}: {error}")
    return f"It failed with {type(error).__name__}, whose message was shown as a warning."
