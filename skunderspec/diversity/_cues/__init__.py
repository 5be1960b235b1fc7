"""The first stage of a fit: finding the cues that each explain the labels."""

from skunderspec.diversity._cues._groups import Grouping
from skunderspec.diversity._cues._removal import Removal
from skunderspec.diversity._cues._report import Cues
from skunderspec.diversity._cues._search import Finding, find_cues

__all__ = ["Cues", "Finding", "Grouping", "Removal", "find_cues"]
