"""What the displays of a classifier's probabilities in each environment share."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

from numpy.typing import ArrayLike


class FromEstimator:
    from_predictions: ClassVar[Callable[..., Any]]

    @classmethod
    def from_estimator(
        cls, estimator: Any, X: Any, y: ArrayLike, *, groups: ArrayLike, **options: Any
    ) -> Self:
        """Compute and plot from a fitted classifier.

        Parameters
        ----------
        estimator : classifier
            Fitted, with ``predict_proba``.
        X : array-like of shape (n_samples, ...)
            Rows that the classifier was not trained on.
        y : array-like of shape (n_samples,)
            Their labels.
        groups : array-like of shape (n_samples,)
            Their environments.
        **options
            Passed to :meth:`from_predictions`.

        Returns
        -------
        display
            Of this class.
        """
        y_prob = estimator.predict_proba(X)
        return cls.from_predictions(y, y_prob, groups=groups, labels=estimator.classes_, **options)
