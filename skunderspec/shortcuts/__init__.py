"""Find the cues that a model leans on, name them, and let sites or target rows judge them."""

from skunderspec.shortcuts._find import find_shortcuts
from skunderspec.shortcuts._report import ShortcutReport

__all__ = ["ShortcutReport", "find_shortcuts"]
