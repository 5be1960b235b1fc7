"""Warnings and errors that a caller may want to filter or catch."""

__all__ = [
    "CollapseWarning",
    "DataScaleWarning",
    "EnvironmentWarning",
    "MissingGroupsWarning",
    "TrainingDivergedError",
]


class MissingGroupsWarning(UserWarning):
    """``groups`` did not arrive, so all rows were treated as one environment."""


class EnvironmentWarning(UserWarning):
    """Some environments are too few, too small, one-sided or ambiguously named."""


class DataScaleWarning(UserWarning):
    """Unlabeled or validation rows seem not to have been preprocessed like ``X``."""


class CollapseWarning(UserWarning):
    """A penalty drove the model to a nearly constant prediction."""


class TrainingDivergedError(ValueError):
    """The training loss stopped being finite."""
