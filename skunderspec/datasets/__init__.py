"""Data sets whose cues, and whose spurious features, are known."""

from skunderspec.datasets._collages import fetch_collages, make_collages
from skunderspec.datasets._colored_digits import make_colored_digits
from skunderspec.datasets._confounded import make_confounded, make_confounded_environments
from skunderspec.datasets._hospitals import make_hospitals
from skunderspec.datasets._linear_gaussian import (
    make_linear_gaussian_classification,
    make_linear_gaussian_regression,
)
from skunderspec.datasets._redundant_cues import make_redundant_cues
from skunderspec.datasets._region_questions import make_region_questions
from skunderspec.datasets._two_bit import make_two_bit

__all__ = [
    "fetch_collages",
    "make_collages",
    "make_colored_digits",
    "make_confounded",
    "make_confounded_environments",
    "make_hospitals",
    "make_linear_gaussian_classification",
    "make_linear_gaussian_regression",
    "make_redundant_cues",
    "make_region_questions",
    "make_two_bit",
]
