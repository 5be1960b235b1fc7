"""A table in which several blocks of features each give the label."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import Bunch, check_random_state

from skunderspec._parameters import BOOLEAN, RANDOM_STATE, check_parameter, integer, number
from skunderspec.datasets._cues import Pool, SplitSizes, draw_splits

_MEASUREMENT_NOISE = 0.5


def make_redundant_cues(
    n_samples: int = 5_000,
    *,
    n_cues: int = 3,
    n_features_per_cue: int = 5,
    n_noise_features: int = 10,
    n_classes: int = 2,
    class_sep: float = 5.0,
    n_val: int = 1_000,
    n_unlabeled: int = 2_000,
    n_target: int = 200,
    n_test: int = 2_000,
    as_frame: bool = False,
    random_state: int | np.random.RandomState | None = None,
) -> Bunch:
    """Make a table that can be explained in ``n_cues`` different ways.

    A cue is a hidden quantity: its class times ``class_sep``, plus standard normal noise. The
    cue's features are noisy measurements of it, so they are correlated even within a class. In
    training all cues show the label, and with the defaults each alone is about 99% accurate.

    Parameters
    ----------
    n_samples : int, default=5_000
        Training rows.
    n_cues : int, default=3
        The number of ways to explain the training rows.
    n_features_per_cue : int, default=5
        Measurements of each cue.
    n_noise_features : int, default=10
        Further features, independent of everything.
    n_classes : int, default=2
        The classes lie in a row along each cue.
    class_sep : float, default=5.0
        The distance between neighbouring classes, in standard deviations of a cue.
    n_val, n_unlabeled, n_target, n_test : int
        The sizes of the other splits, as in :func:`make_collages`.
    as_frame : bool, default=False
        Return every set of rows as a DataFrame with named columns.
    random_state : int or RandomState, default=None
        Seeds every draw.

    Returns
    -------
    data : Bunch
        The splits of :func:`make_collages`, with a cue in the place of a tile, and

        ``cue_names``
            "cue0", "cue1" and so on.
        ``feature_names``
            Such as "cue0_3" and "noise_7".
        ``feature_cues``
            Each feature's cue, or -1 for noise, of shape (n_features,).

    Examples
    --------
    >>> from sklearn.linear_model import LogisticRegression
    >>> from skunderspec.datasets import make_redundant_cues
    >>> data = make_redundant_cues(n_cues=4, random_state=0)
    >>> model = LogisticRegression().fit(data.X, data.y)
    >>> model.score(data.X_val, data.y_val)
    1.0
    >>> print(f"{model.score(data.X_test[0], data.y_test[0]):.2f}")
    0.68
    """
    sizes = SplitSizes(n_samples, n_val, n_unlabeled, n_target, n_test)
    check_parameter("n_cues", n_cues, integer(1))
    check_parameter("n_features_per_cue", n_features_per_cue, integer(1))
    check_parameter("n_noise_features", n_noise_features, integer(0))
    check_parameter("n_classes", n_classes, integer(2))
    check_parameter("class_sep", class_sep, number(0))
    check_parameter("as_frame", as_frame, BOOLEAN)
    check_parameter("random_state", random_state, RANDOM_STATE)
    rng = check_random_state(random_state)

    cue_names = [f"cue{k}" for k in range(n_cues)]
    names = [f"{cue}_{j}" for cue in cue_names for j in range(n_features_per_cue)]
    names += [f"noise_{j}" for j in range(n_noise_features)]
    measured = np.repeat(np.arange(n_cues), n_features_per_cue)
    loadings = rng.uniform(0.7, 1.3, len(measured)) * rng.choice([-1, 1], len(measured))

    def make_rows(shown: np.ndarray, pool: Pool) -> Any:
        cues = rng.normal(class_sep * (shown - (n_classes - 1) / 2))
        features = rng.normal(cues[:, measured] * loadings, _MEASUREMENT_NOISE)
        X = np.hstack([features, rng.normal(size=(len(shown), n_noise_features))])
        return pd.DataFrame(X, columns=names) if as_frame else X

    return Bunch(
        **draw_splits(make_rows, n_cues, n_classes, sizes, rng),
        cue_names=cue_names,
        feature_names=names,
        feature_cues=np.pad(measured, (0, n_noise_features), constant_values=-1),
    )
