"""The matrix of disagreement between an ensemble's members."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from skunderspec.metrics import disagreement
from skunderspec.plotting import _canvas

_MAX_ANNOTATED, _MAX_TICKS = 12, 50


class DisagreementDisplay:
    """How often each pair of members predicts different labels.

    Members that agree on validation rows and disagree on new ones show underspecified data.

    Parameters
    ----------
    matrix : array-like of shape (n_members, n_members)
        From :func:`~skunderspec.metrics.disagreement`.
    names : sequence of str, default=None
        The members' names. By default their positions.

    Attributes
    ----------
    ax_ : Axes
        Where it is drawn.
    figure_ : Figure
        The figure that holds it.

    Examples
    --------
    >>> from skunderspec.plotting import DisagreementDisplay
    >>> DisagreementDisplay.from_predictions([[0, 0, 1, 1], [0, 1, 0, 1]]).matrix
    array([[0. , 0.5],
           [0.5, 0. ]])
    """

    def __init__(self, matrix: ArrayLike, *, names: Sequence[str] | None = None) -> None:
        self.matrix = np.asarray(matrix)
        self.names = names

    @classmethod
    def from_estimator(cls, ensemble: Any, X: Any, **options: Any) -> Self:
        """Plot the disagreement of a fitted ensemble's members.

        Parameters
        ----------
        ensemble : DiverseEnsembleClassifier
            Fitted.
        X : array-like of shape (n_samples, ...)
            Usually unlabeled rows from where the model will be used.
        **options
            Passed to :meth:`from_predictions`.

        Returns
        -------
        DisagreementDisplay
        """
        predict = _canvas.require(ensemble, "predict_members", "a DiverseEnsembleClassifier")
        return cls.from_predictions(predict(X), **options)

    @classmethod
    def from_predictions(
        cls,
        predictions: ArrayLike,
        *,
        names: Sequence[str] | None = None,
        sample_weight: ArrayLike | None = None,
        ax: Any = None,
    ) -> Self:
        """Plot the disagreement of any models.

        Parameters
        ----------
        predictions : array-like of shape (n_members, n_samples)
            Each model's predicted labels.
        names : sequence of str, default=None
            The models' names. By default their positions.
        sample_weight : array-like of shape (n_samples,), default=None
            The importance of each row.
        ax : Axes, default=None
            Where to draw. By default a new figure.

        Returns
        -------
        DisagreementDisplay
        """
        return cls(disagreement(predictions, sample_weight=sample_weight), names=names).plot(ax=ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw the matrix.

        Parameters
        ----------
        ax : Axes, default=None
            Where to draw. By default a new figure.

        Returns
        -------
        DisagreementDisplay
            This display.
        """
        n_members = len(self.matrix)
        names = _canvas.check_names(self.names, n_members, "names", default="{}")
        side = np.clip(2.2 + 0.32 * n_members, 3.5, 8)
        ax = _canvas.single_axes(ax, (side + 1, side))
        # A fixed scale keeps near agreement pale. Unrelated balanced guesses differ by a half.
        top = max(0.5, self.matrix.max())
        image = ax.imshow(self.matrix, cmap="Blues", vmin=0, vmax=top)
        label = "Rows with different labels"
        ax.figure.colorbar(image, ax=ax, shrink=0.8, label=label, format="{x:.0%}")
        if n_members <= _MAX_ANNOTATED:
            for (row, column), share in np.ndenumerate(self.matrix):
                text = "" if row == column else f"{share:.0%}"
                colour = "white" if share > 0.6 * top else "black"
                ax.text(column, row, text, ha="center", va="center", color=colour, size="small")
        step = 1 + (n_members - 1) // _MAX_TICKS
        ticks, style = range(0, n_members, step), {"size": "small", **_canvas.AS_TYPED}
        upright = max(map(len, names)) > 2 or n_members > 30
        ax.set_xticks(ticks, names[::step], rotation=90 * upright, **style)
        ax.set_yticks(ticks, names[::step], **style)
        if self.names is None:
            ax.set(xlabel="Member", ylabel="Member")
        self.ax_, self.figure_ = ax, ax.figure
        return self
