"""Images made of tiles, any one of which gives the label of a training row."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import ortho_group
from sklearn.utils import Bunch, check_random_state

from skunderspec._parameters import BOOLEAN, RANDOM_STATE, check_parameter, integer
from skunderspec.datasets._cues import Pool, SplitSizes, draw_splits
from skunderspec.datasets._tiles import SOURCE_CLASSES, Tile, digit_tiles, source_tiles, user_tiles


def make_collages(
    tiles: Mapping[str, tuple[ArrayLike, ArrayLike]] | None = None,
    *,
    n_samples: int = 10_000,
    n_val: int = 1_000,
    n_unlabeled: int = 5_000,
    n_target: int = 200,
    n_test: int = 2_000,
    shuffle_positions: bool = False,
    rotate: bool = False,
    random_state: int | np.random.RandomState | None = None,
) -> Bunch:
    """Make images whose tiles all agree with the label in training, and only one at test time.

    The training rows cannot tell which tile matters, and the test sets show which tiles a model
    uses. Each tile's images are split three ways, so that no image is shared between the training
    and unlabeled rows, the validation and target rows, and the test sets.

    Parameters
    ----------
    tiles : dict, default=None
        Maps each tile's name to ``(images, labels)``, of shapes (n_images, height, width) and
        (n_images,). All tiles need the same height, width and number of classes. A tile's
        classes, in sorted order, stand for the collage's classes 0, 1 and so on. None takes four
        two-class tasks on the 8×8 digits that scikit-learn ships, the easiest first.
    n_samples : int, default=10_000
        Training rows.
    n_val : int, default=1_000
        Validation rows, drawn like the training rows.
    n_unlabeled : int, default=5_000
        Unlabeled rows, in which the tiles are independent.
    n_target : int, default=200
        Rows per tile in which only that tile gives the label, for selecting a model.
    n_test : int, default=2_000
        Test rows per tile.
    shuffle_positions : bool, default=False
        Put the tiles in a new random order in every row.
    rotate : bool, default=False
        Mix all pixels by one random rotation, as a learned embedding mixes its causes.
    random_state : int or RandomState, default=None
        Seeds every draw.

    Returns
    -------
    data : Bunch
        ``X``, ``y``
            Training rows, float32 of shape (n_samples, n_features), and their labels.
        ``X_val``, ``y_val``
            Validation rows, in which all tiles agree with the label as well.
        ``X_unlabeled``
            Shape (n_unlabeled, n_features).
        ``X_test``, ``y_test``
            Lists with one set per tile. In set ``k`` only tile ``k`` agrees with the label.
        ``X_target``, ``y_target``
            Lists of the same kind, to select on.
        ``cue_names``
            The tiles' names.
        ``feature_cues``
            Each pixel's tile, of shape (n_features,). None with ``shuffle_positions``.
        ``image_shape``
            The collage's (height, width).
        ``rotation``
            None, or with ``rotate`` the matrix for which ``X @ rotation.T`` gives the pixels.

    See Also
    --------
    fetch_collages : The collages of Teney et al., from four real image collections.

    Examples
    --------
    An ordinary model uses the easiest tile alone:

    >>> from sklearn.linear_model import LogisticRegression
    >>> from skunderspec.datasets import make_collages
    >>> data = make_collages(n_samples=2000, random_state=0)
    >>> model = LogisticRegression().fit(data.X, data.y)
    >>> [round(model.score(X, y), 1) for X, y in zip(data.X_test, data.y_test)]
    [1.0, 0.5, 0.5, 0.5]
    """
    sizes = SplitSizes(n_samples, n_val, n_unlabeled, n_target, n_test)
    rng = _check_options(shuffle_positions, rotate, random_state)
    stock = user_tiles(digit_tiles() if tiles is None else tiles, rng)
    return _assemble(stock, sizes, shuffle_positions, rotate, rng)


def fetch_collages(
    *,
    data_home: str | os.PathLike | None = None,
    download_if_missing: bool = True,
    sources: Sequence[str] = tuple(SOURCE_CLASSES),
    stride: int = 4,
    n_samples: int = 51_200,
    n_val: int = 2_000,
    n_unlabeled: int = 20_000,
    n_target: int = 200,
    n_test: int = 5_000,
    shuffle_positions: bool = False,
    rotate: bool = False,
    random_state: int | np.random.RandomState | None = None,
) -> Bunch:
    """Make the collages of Teney et al. from MNIST, SVHN, Fashion-MNIST and CIFAR-10.

    The tiles show 0 or 1 (MNIST, SVHN), a pullover or a coat (Fashion-MNIST), and an automobile
    or a truck (CIFAR-10), in grey values from 0 to 1. The test sets use each collection's own
    test images. SVHN is for non-commercial use only.

    Parameters
    ----------
    data_home : path, default=None
        The folder of ``mnist.npz``, ``svhn.npz``, ``fashion_mnist.npz`` and ``cifar10.npz``, in
        the format given in :ref:`data-folder`. None means scikit-learn's data folder.
    download_if_missing : bool, default=True
        Make a missing file from OpenML, through :func:`sklearn.datasets.fetch_openml`. The four
        downloads come to more than a gigabyte.
    sources : sequence of str, default=("mnist", "svhn", "fashion_mnist", "cifar10")
        The tiles to use, in reading order.
    stride : int, default=4
        Keep every ``stride``-th row and column of each 32×32 tile.
    n_samples, n_val, n_unlabeled, n_target, n_test : int
        The sizes of the splits, as in :func:`make_collages`.
    shuffle_positions, rotate : bool, default=False
        As in :func:`make_collages`.
    random_state : int or RandomState, default=None
        Seeds every draw.

    Returns
    -------
    data : Bunch
        With the same keys as that of :func:`make_collages`.

    Examples
    --------
    >>> from skunderspec.datasets import fetch_collages
    >>> data = fetch_collages(random_state=0)  # doctest: +SKIP
    >>> images = data.X.reshape(-1, *data.image_shape)  # doctest: +SKIP
    """
    sizes = SplitSizes(n_samples, n_val, n_unlabeled, n_target, n_test)
    check_parameter("stride", stride, integer(1, 32))
    rng = _check_options(shuffle_positions, rotate, random_state)
    stock = source_tiles(sources, stride, data_home, download_if_missing, rng)
    return _assemble(stock, sizes, shuffle_positions, rotate, rng)


def _check_options(shuffle_positions: Any, rotate: Any, random_state: Any) -> np.random.RandomState:
    check_parameter("shuffle_positions", shuffle_positions, BOOLEAN)
    check_parameter("rotate", rotate, BOOLEAN)
    check_parameter("random_state", random_state, RANDOM_STATE)
    return check_random_state(random_state)


def _assemble(
    tiles: list[Tile],
    sizes: SplitSizes,
    shuffle_positions: bool,
    rotate: bool,
    rng: np.random.RandomState,
) -> Bunch:
    owners = _arrange(np.stack([np.full(tile.shape, k) for k, tile in enumerate(tiles)])[None])[0]
    # Always drawn, so that one seed gives the same collages with and without the rotation.
    rotation_seed = rng.randint(2**31 - 1)
    rotation = None
    if rotate:
        rotation = ortho_group.rvs(owners.size, random_state=rotation_seed).astype(np.float32)

    def make_rows(shown: np.ndarray, pool: Pool) -> np.ndarray:
        images = np.stack([tile.draw(shown[:, k], pool, rng) for k, tile in enumerate(tiles)], 1)
        if shuffle_positions:
            order = rng.random_sample(shown.shape).argsort(axis=1)
            images = images[np.arange(len(images))[:, None], order]
        pixels = _arrange(images).reshape(len(images), owners.size)
        return pixels if rotation is None else pixels @ rotation

    return Bunch(
        **draw_splits(make_rows, len(tiles), tiles[0].n_classes, sizes, rng),
        cue_names=[tile.name for tile in tiles],
        feature_cues=None if shuffle_positions else owners.ravel(),
        image_shape=owners.shape,
        rotation=rotation,
    )


def _arrange(images: np.ndarray) -> np.ndarray:
    """Lay (n_rows, n_tiles, height, width) out on the squarest grid that has no gap."""
    n_rows, n_tiles, height, width = images.shape
    down = max(n for n in range(1, math.isqrt(n_tiles) + 1) if n_tiles % n == 0)
    across = n_tiles // down
    grid = images.reshape(n_rows, down, across, height, width).swapaxes(2, 3)
    return grid.reshape(n_rows, down * height, across * width)
