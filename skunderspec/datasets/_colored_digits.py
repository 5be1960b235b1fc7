"""Handwritten digits whose colour predicts the label better than their shape, until it does not."""

import os
from collections.abc import Sequence

import numpy as np
from sklearn.datasets import load_digits
from sklearn.utils import Bunch, check_random_state

from skunderspec._parameters import NONE, RANDOM_STATE, check_parameter, integer, one_of
from skunderspec.datasets._sources import ImageSource, load_image_source
from skunderspec.datasets._two_bit import PROBABILITIES, PROBABILITY, flip

_DIGITS_TEST_ROWS = 360
_DIGITS_PER_ENVIRONMENT = 5000


def make_colored_digits(
    n_per_environment: int | None = None,
    *,
    source: str = "digits",
    label_noise: float = 0.25,
    color_noise: Sequence[float] = (0.1, 0.2),
    test_color_noise: float = 0.9,
    data_home: str | os.PathLike | None = None,
    download_if_missing: bool = True,
    random_state: int | np.random.RandomState | None = None,
) -> Bunch:
    """Generate Colored MNIST, or a small version of it that needs no download.

    The label says whether the digit is 5 or more, and is flipped at the same rate everywhere.
    The digit is then drawn in the colour of its label, flipped at a rate that depends on the
    environment. The problem is from Arjovsky, Bottou, Gulrajani and Lopez-Paz, "Invariant Risk
    Minimization". No test image appears in a training environment.

    Parameters
    ----------
    n_per_environment : int or None, default=None
        Rows in each training environment. None shares out MNIST's training images, or takes
        5,000 of the bundled digits. Images repeat, with new noise, if there are too few.
    source : {"digits", "mnist"}, default="digits"
        The 8×8 digits that scikit-learn ships, or every second pixel of MNIST, 14×14.
    label_noise : float, default=0.25
        How often the label disagrees with the digit.
    color_noise : sequence of float, default=(0.1, 0.2)
        How often the colour disagrees with the label, in each training environment.
    test_color_noise : float, default=0.9
        The same in the test environment.
    data_home : str, path or None, default=None
        The folder of ``mnist.npz``, which is made from OpenML if it is not there. None means
        scikit-learn's data folder.
    download_if_missing : bool, default=True
        If False, a missing ``mnist.npz`` is an error.
    random_state : int, RandomState or None, default=None
        Seed of the draws.

    Returns
    -------
    data : :class:`~sklearn.utils.Bunch`
        X : float32 ndarray of shape (n_samples, n_features)
            Pixels from 0 to 1. The channel that is not the digit's colour is 0.
        y, groups : ndarray of shape (n_samples,)
            The label, 0 or 1, and the environment, from 0.
        X_test, y_test : ndarray of shape (n_test, n_features) and (n_test,)
            The test environment: each test image of the source, once.
        image_shape : tuple
            (2, height, width), the shape of a row as an image.
        digit, color, digit_test, color_test : ndarray
            Each row's digit, 0 to 9, and colour, 0 or 1.
        invariant_accuracy : float
            The best accuracy without the colour, ``1 - label_noise``.

    Examples
    --------
    >>> from skunderspec.datasets import make_colored_digits
    >>> data = make_colored_digits(random_state=0)
    >>> print(f"{(data.color == data.y).mean():.2f}")  # how often the colour gives the label
    0.85
    >>> print(f"{(data.color_test == data.y_test).mean():.1f}")
    0.1
    """
    check_parameter("n_per_environment", n_per_environment, NONE | integer(1))
    check_parameter("source", source, one_of("digits", "mnist"))
    check_parameter("label_noise", label_noise, PROBABILITY)
    check_parameter("color_noise", color_noise, PROBABILITIES)
    check_parameter("test_color_noise", test_color_noise, PROBABILITY)
    check_parameter("random_state", random_state, RANDOM_STATE)
    rng = check_random_state(random_state)

    if source == "mnist":
        images = _small_mnist(data_home, download_if_missing)
        size = n_per_environment or len(images.X_train) // len(color_noise)
    else:
        images = _bundled_digits(rng)
        size = n_per_environment or _DIGITS_PER_ENVIRONMENT
    groups = np.repeat(np.arange(len(color_noise)), size)
    drawn = np.resize(rng.permutation(len(images.X_train)), len(groups))
    digit = images.y_train[drawn]
    rates = np.asarray(color_noise)[groups]
    X, y, color = _paint(images.X_train[drawn], digit, label_noise, rates, rng)
    X_test, y_test, color_test = _paint(
        images.X_test, images.y_test, label_noise, test_color_noise, rng
    )
    return Bunch(
        X=X,
        y=y,
        groups=groups,
        X_test=X_test,
        y_test=y_test,
        image_shape=(2, *images.X_train.shape[1:]),
        digit=digit,
        color=color,
        digit_test=images.y_test,
        color_test=color_test,
        invariant_accuracy=max(label_noise, 1 - label_noise),
    )


def _small_mnist(data_home: str | os.PathLike | None, download_if_missing: bool) -> ImageSource:
    full = load_image_source("mnist", data_home, download_if_missing)
    return full._replace(X_train=full.X_train[:, ::2, ::2], X_test=full.X_test[:, ::2, ::2])


def _bundled_digits(rng: np.random.RandomState) -> ImageSource:
    digits = load_digits()
    images = (digits.images * (255 / 16)).round().astype(np.uint8)
    test, train = np.split(rng.permutation(len(images)), [_DIGITS_TEST_ROWS])
    return ImageSource(images[train], digits.target[train], images[test], digits.target[test])


def _paint(
    images: np.ndarray,
    digit: np.ndarray,
    label_noise: float,
    color_noise: float | np.ndarray,
    rng: np.random.RandomState,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    y = flip((digit >= 5).astype(np.int64), label_noise, rng)
    color = flip(y, color_noise, rng)
    painted = np.zeros((len(images), 2, *images.shape[1:]), dtype=np.float32)
    painted[np.arange(len(images)), color] = images / np.float32(255)
    return painted.reshape(len(images), -1), y, color
