"""The first stage of a fit: finding the cues that each explain the labels."""

from skunderspec.diversity._cues._additive import CueReader
from skunderspec.diversity._cues._groups import MAX_FEATURES, Grouping
from skunderspec.diversity._cues._report import Cues
from skunderspec.diversity._cues._search import MAX_MEMBERS, Finding, find_cues

__all__ = ["MAX_FEATURES", "MAX_MEMBERS", "CueReader", "Cues", "Finding", "Grouping", "find_cues"]
