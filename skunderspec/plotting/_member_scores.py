"""The spread of the members' scores, in the training environment and outside it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from skunderspec._parameters import Rule, check_parameter
from skunderspec.metrics._named import Metric, prepare_output, resolve_metric
from skunderspec.plotting import _canvas

_MAX_COLOURED = 10
_DATASETS = Rule(
    "a dict such as {'in domain': (X_val, y_val), 'new site': (X_new, y_new)}",
    lambda value: (
        isinstance(value, Mapping)
        and len(value) > 0
        and all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in value.values())
    ),
)


class MemberScoreDisplay:
    """Each member's score on several data sets, beside the unconstrained baseline's.

    Members that score alike on validation rows and far apart elsewhere use different cues.

    Parameters
    ----------
    scores : DataFrame
        One row per member, and one column per data set.
    baseline : array-like of shape (n_datasets,), default=None
        The baseline's score on each.
    score_name : str, default="Accuracy"
        The label of the vertical axis.
    majority_rate : array-like of shape (n_datasets,), default=None
        The share of the most frequent class in each, which a constant prediction would score.

    Attributes
    ----------
    ax_ : Axes
        Where it is drawn.
    figure_ : Figure
        The figure that holds it.

    Examples
    --------
    >>> import pandas as pd
    >>> from skunderspec.plotting import MemberScoreDisplay
    >>> scores = pd.DataFrame({"validation": [0.95, 0.93], "new hospital": [0.52, 0.90]})
    >>> display = MemberScoreDisplay(scores, baseline=[0.96, 0.55]).plot()
    >>> [round(float(bar.get_height()), 2) for bar in display.ax_.patches]  # the members' spread
    [0.02, 0.38]
    """

    def __init__(
        self,
        scores: pd.DataFrame,
        *,
        baseline: ArrayLike | None = None,
        score_name: str = "Accuracy",
        majority_rate: ArrayLike | None = None,
    ) -> None:
        self.scores = scores
        self.baseline = baseline
        self.score_name = score_name
        self.majority_rate = majority_rate

    @classmethod
    def from_estimator(
        cls,
        ensemble: Any,
        datasets: Mapping[str, tuple[Any, ArrayLike]],
        *,
        metric: str | Callable[..., float] = "accuracy",
        ax: Any = None,
    ) -> Self:
        """Score a fitted ensemble's members and baseline, and plot them.

        Accuracy is drawn beside the majority rate.

        Parameters
        ----------
        ensemble : DiverseEnsembleClassifier
            Fitted.
        datasets : dict of str to (X, y)
            Named sets of labelled rows, usually the training environment's first.
        metric : str or callable, default="accuracy"
            A name or function that :func:`~skunderspec.metrics.environment_score` accepts.
        ax : Axes, default=None
            Where to draw. By default a new figure.

        Returns
        -------
        MemberScoreDisplay
        """
        _canvas.require(ensemble, "predict_members", "a DiverseEnsembleClassifier")
        check_parameter("datasets", datasets, _DATASETS)
        resolved = resolve_metric(metric)
        table = pd.DataFrame(
            {name: _score_all(ensemble, X, y, resolved) for name, (X, y) in datasets.items()}
        )
        name = getattr(metric, "__name__", str(metric)).replace("_", " ")
        score_name = name.upper() if name in ("auc", "ece", "mmce") else name.capitalize()
        rates = None
        if name in ("accuracy", "accuracy score"):
            rates = [pd.Series(np.ravel(y)).value_counts(True).max() for _, y in datasets.values()]
        options = {"baseline": table.iloc[-1], "score_name": score_name, "majority_rate": rates}
        return cls(table.iloc[:-1], **options).plot(ax=ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw the scores.

        Parameters
        ----------
        ax : Axes, default=None
            Where to draw. By default a new figure.

        Returns
        -------
        MemberScoreDisplay
            This display.
        """
        scores = self.scores.to_numpy(dtype=float)
        n_members, n_sets = scores.shape
        ax = _canvas.single_axes(ax, (3 + 0.95 * n_sets, 4))
        places, low, high = np.arange(n_sets), scores.min(axis=0), scores.max(axis=0)
        ax.bar(places, high - low, 0.6, low, color="0.92", zorder=0)
        ax.use_sticky_edges = False
        coloured = n_members <= _MAX_COLOURED
        offsets = np.linspace(-0.3, 0.3, n_members + 2)[1:-1]
        dots = [
            ax.plot(places + offset, row, "o", color=f"C{member * coloured}", ms=4 + 2 * coloured)[
                0
            ]
            for member, (offset, row) in enumerate(zip(offsets, scores, strict=True))
        ]
        names = [f"member {name}" for name in self.scores.index] if coloured else ["members"]
        entries = list(zip(dots, names, strict=False))
        if self.baseline is not None:
            bars = ax.hlines(self.baseline, places - 0.38, places + 0.38, color="k", zorder=1)
            entries.append((bars, "baseline"))
        if self.majority_rate is not None:
            guides = ax.hlines(
                self.majority_rate, places - 0.45, places + 0.45, **_canvas.GUIDE_LINE
            )
            entries.append((guides, "majority rate"))
        _canvas.add_legend(ax, entries, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        labels = _canvas.as_text(self.scores.columns)
        slant = {"rotation": 30, "ha": "right"} if max(map(len, labels)) > 12 else {}
        ax.set_xticks(places, labels, **slant, **_canvas.AS_TYPED)
        ax.set_ylabel(self.score_name, **_canvas.AS_TYPED)
        _canvas.open_frame(ax)
        self.ax_, self.figure_ = ax, ax.figure
        return self


def _score_all(ensemble: Any, X: Any, y: ArrayLike, metric: Metric) -> list[float]:
    """The score of each member, then of the baseline."""
    y, method = np.asarray(y), metric.response_method
    outputs = [*getattr(ensemble, f"{method}_members")(X), getattr(ensemble.baseline_, method)(X)]
    prepared = (prepare_output(metric, ensemble, output, y, {}) for output in outputs)
    return [metric.function(y, y_pred, **params) for y_pred, params in prepared]
