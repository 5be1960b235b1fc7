"""Which inputs each member of an ensemble relies on."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import gen_batches, indexable
from sklearn.utils.validation import check_is_fitted

from skunderspec._parameters import NONE, Rule, check_parameter, integer
from skunderspec.plotting import _canvas
from skunderspec.plotting._pictures import as_picture, channels_last

_CELLS_PER_CHUNK = 2**22
_IMAGE_SHAPE = NONE | Rule(
    "two or three positive integers",
    lambda shape: np.shape(shape) in ((2,), (3,)) and all(map(integer(1).accepts, shape)),
)


class MemberGradientDisplay:
    """The size of each member's input gradient: maps for images, and bars for tables.

    Each panel has its own scale.

    Parameters
    ----------
    importances : array-like of shape (n_members, n_features) or (n_members, height, width)
        Non-negative; two dimensions give bar charts, and three give maps.
    feature_names : sequence of str, default=None
        The names of a table's columns.
    image : array-like of shape (height, width) or (height, width, 3), default=None
        A picture to show before the maps, in grey or in colour.

    Attributes
    ----------
    ax_ : ndarray of Axes
        One for the picture, if there is one, and one per member.
    figure_ : Figure
        The figure that holds them.

    Examples
    --------
    >>> from skunderspec.plotting import MemberGradientDisplay
    >>> importances = [[0.9, 0.1, 0.0], [0.0, 0.2, 0.8]]
    >>> display = MemberGradientDisplay(importances, feature_names=["age", "dose", "scanner"])
    >>> [label.get_text() for label in display.plot().ax_[1].get_yticklabels()]
    ['scanner', 'dose']
    """

    def __init__(
        self,
        importances: ArrayLike,
        *,
        feature_names: Sequence[str] | None = None,
        image: ArrayLike | None = None,
    ) -> None:
        self.importances = np.asarray(importances, dtype=float)
        self.feature_names = feature_names
        self.image = image

    @classmethod
    def from_estimator(
        cls,
        ensemble: Any,
        X: Any,
        *,
        image_shape: Sequence[int] | None = None,
        feature_names: Sequence[str] | None = None,
        max_features: int = 8,
        ax: Any = None,
    ) -> Self:
        """Plot the mean absolute gradient of a fitted ensemble's members over the rows of ``X``.

        Bars show the ensemble's ``attributions``, which do not depend on the columns' units and
        are summed within any ``feature_groups``. An image's gradients are summed over its
        channels, and shown beside the first image.

        Parameters
        ----------
        ensemble : DiverseEnsembleClassifier
            Fitted.
        X : array-like of shape (n_samples, ...)
            A table, or images: flat, or with channels first, last or absent.
        image_shape : sequence of int, default=None
            The shape of one image, if ``X`` holds flattened ones.
        feature_names : sequence of str, default=None
            By default those of the columns or feature groups that the ensemble was fitted on.
        max_features : int, default=8
            The most bars per member. Features that it does not use get none.
        ax : array-like of Axes, default=None
            One per member, after one for the picture if ``X`` holds images. By default a new
            figure.

        Returns
        -------
        MemberGradientDisplay
        """
        _canvas.require(ensemble, "input_gradients", "a DiverseEnsembleClassifier")
        check_is_fitted(ensemble)
        check_parameter("image_shape", image_shape, _IMAGE_SHAPE)
        (X,) = indexable(X if hasattr(X, "shape") else np.asarray(X))
        if image_shape is not None and math.prod(image_shape) != math.prod(X.shape[1:]):
            raise ValueError(
                f"image_shape={tuple(image_shape)} does not fit the rows of X, of shape "
                f"{X.shape[1:]}. Pass the shape that the images had before they were flattened."
            )
        if image_shape is None and (len(X.shape) == 2 or ensemble.feature_groups is not None):
            sizes = _mean_size(ensemble.attributions, X, ensemble.n_estimators_)
            names = _default_names(ensemble) if feature_names is None else feature_names
            return cls(sizes, feature_names=names).plot(ax=ax, max_features=max_features)
        sizes = _mean_size(ensemble.input_gradients, X, ensemble.n_estimators_)
        first = X[:1].toarray() if hasattr(X, "toarray") else np.asarray(X[:1])
        shape = X.shape[1:] if image_shape is None else image_shape
        if len(shape) > 3:
            raise ValueError(
                f"The rows of X, of shape {shape}, are not flat pictures. Reduce "
                "input_gradients(X) yourself, and pass the result to MemberGradientDisplay."
            )
        maps = [channels_last(size.reshape(shape)).sum(axis=2) for size in sizes]
        return cls(maps, image=as_picture(first.reshape(shape))).plot(ax=ax)

    def plot(self, ax: Any = None, *, max_features: int = 8) -> Self:
        """Draw the maps or the bar charts.

        Parameters
        ----------
        ax : array-like of Axes, default=None
            One per panel. By default a new figure.
        max_features : int, default=8
            The most bars per member. Features that it does not use get none.

        Returns
        -------
        MemberGradientDisplay
            This display.
        """
        check_parameter("max_features", max_features, integer(1))
        if self.importances.ndim not in (2, 3):
            raise ValueError(
                f"importances has shape {self.importances.shape}. Pass (n_members, n_features) "
                "or (n_members, height, width)."
            )
        is_table = self.importances.ndim == 2
        self.ax_ = self._plot_bars(ax, max_features) if is_table else self._plot_maps(ax)
        for member, panel in enumerate(self.ax_[-len(self.importances) :]):
            panel.set_title(f"member {member}", size="medium")
        self.figure_ = self.ax_[0].figure
        return self

    def _plot_maps(self, ax: Any) -> np.ndarray:
        n_members, height, width = self.importances.shape
        n_panels = n_members + (self.image is not None)
        size = (1.6, 1.6 * np.clip(height / width, 0.3, 2) + 0.15)
        axes = _canvas.panel_grid(ax, n_panels, _even_columns(n_panels, 7), size)
        if self.image is not None:
            axes[0].imshow(as_picture(self.image), cmap="gray", interpolation="nearest")
            axes[0].set_title("an input", size="medium")
        for panel, sizes in zip(axes[-n_members:], self.importances, strict=True):
            panel.imshow(sizes, cmap="magma", vmin=0, interpolation="nearest")
        for panel in axes:
            panel.set_axis_off()
        return axes

    def _plot_bars(self, ax: Any, max_features: int) -> np.ndarray:
        n_members, n_features = self.importances.shape
        names = _canvas.check_names(self.feature_names, n_features, "feature_names", default="x{}")
        tops = np.argsort(-self.importances, axis=1, kind="stable")[:, :max_features]
        longest = max(len(names[feature]) for feature in tops.flat)
        size = (1.9 + 0.07 * longest, 0.55 + 0.2 * tops.shape[1])
        axes = _canvas.panel_grid(ax, n_members, _even_columns(n_members, 4), size)
        for member, (panel, sizes, top) in enumerate(
            zip(axes, self.importances, tops, strict=True)
        ):
            used = top[sizes[top] > 0]
            rows = np.arange(len(used))
            panel.barh(rows, sizes[used] / sizes.sum(), color=f"C{member % 10}")
            panel.set_yticks(rows, [names[i] for i in used], size="small", **_canvas.AS_TYPED)
            panel.set_ylim(len(top) - 0.4, -0.6)
            panel.tick_params(axis="x", labelsize="small")
            panel.locator_params(axis="x", nbins=3)
            _canvas.open_frame(panel)
        if ax is None:
            axes[0].figure.supxlabel("Share of the member's gradient", size="medium")
        return axes


def _mean_size(gradients: Callable[[Any], np.ndarray], X: Any, n_members: int) -> np.ndarray:
    """The mean absolute gradient, flat for each member, from a few rows at a time."""
    n_samples, n_inputs = X.shape[0], math.prod(X.shape[1:])
    chunks = gen_batches(n_samples, max(_CELLS_PER_CHUNK // (n_members * n_inputs), 1))
    total = sum(np.abs(gradients(X[rows])).sum(axis=1, dtype=np.float64) for rows in chunks)
    return np.reshape(total, (n_members, -1)) / n_samples


def _default_names(ensemble: Any) -> Sequence[str] | None:
    if ensemble.feature_groups is None:
        return getattr(ensemble, "feature_names_in_", None)
    return [f"group {group}" for group in np.unique(ensemble.feature_groups) if group >= 0]


def _even_columns(n_panels: int, limit: int) -> int:
    """The fewest columns that need no more rows than ``limit`` columns do."""
    return math.ceil(n_panels / math.ceil(n_panels / limit))
