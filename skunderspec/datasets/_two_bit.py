"""Two binary features, of which one keeps its relation to the label in every environment."""

from collections.abc import Sequence

import numpy as np
from sklearn.utils import Bunch, check_random_state

from skunderspec._parameters import RANDOM_STATE, Rule, check_parameter, integer, number

PROBABILITY = number(0, 1)
PROBABILITIES = Rule(
    "a list of numbers from 0 to 1, one per environment",
    lambda values: (
        isinstance(values, list | tuple | np.ndarray)
        and getattr(values, "ndim", 1) == 1
        and len(values) > 0
        and all(map(PROBABILITY.accepts, values))
    ),
)


def flip(bits: np.ndarray, rate: float | np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """Flip each 0 or 1 with probability ``rate``."""
    return bits ^ (rng.uniform(size=len(bits)) < rate)


def make_two_bit(
    n_per_environment: int = 10_000,
    *,
    invariant_noise: float = 0.25,
    spurious_noise: Sequence[float] = (0.1, 0.2),
    test_spurious_noise: float = 0.9,
    random_state: int | np.random.RandomState | None = None,
) -> Bunch:
    """Generate the two-bit environments, the smallest problem with a spurious feature.

    The label is a fair coin. Each of the two features is the label, written as -1 or 1 and
    flipped at random: the first at the same rate everywhere, the second at a rate that depends
    on the environment. See Wald, Feder, Greenfeld and Shalit, "On Calibration and Out-of-Domain
    Generalization", who take the problem from Kamath, Tangella, Sutherland and Srebro.

    Parameters
    ----------
    n_per_environment : int, default=10_000
        Rows in each training environment, and in the test environment.
    invariant_noise : float, default=0.25
        How often the first feature disagrees with the label.
    spurious_noise : sequence of float, default=(0.1, 0.2)
        How often the second feature disagrees with the label, in each training environment.
    test_spurious_noise : float, default=0.9
        The same in the test environment.
    random_state : int, RandomState or None, default=None
        Seed of the draws.

    Returns
    -------
    data : :class:`~sklearn.utils.Bunch`
        X : ndarray of shape (n_samples, 2)
            The invariant and the spurious feature.
        y, groups : ndarray of shape (n_samples,)
            The label, 0 or 1, and the environment, from 0.
        X_test, y_test : ndarray of shape (n_per_environment, 2) and (n_per_environment,)
            The test environment.
        spurious : ndarray of shape (2,)
            True for the column that is spurious.
        patterns : ndarray of shape (4, 2)
            The four possible rows of ``X``.
        invariant_proba : ndarray of shape (4,)
            The invariant predictor's probability of label 1, for each pattern.

    Examples
    --------
    >>> from skunderspec.datasets import make_two_bit
    >>> data = make_two_bit(random_state=0)
    >>> for X, y in (data.X, data.y), (data.X_test, data.y_test):
    ...     print(((X > 0).T == y).mean(axis=1).round(2))  # how often each feature gives the label
    [0.75 0.85]
    [0.75 0.1 ]
    >>> data.invariant_proba
    array([0.25, 0.25, 0.75, 0.75])
    """
    check_parameter("n_per_environment", n_per_environment, integer(1))
    check_parameter("invariant_noise", invariant_noise, PROBABILITY)
    check_parameter("spurious_noise", spurious_noise, PROBABILITIES)
    check_parameter("test_spurious_noise", test_spurious_noise, PROBABILITY)
    check_parameter("random_state", random_state, RANDOM_STATE)
    rng = check_random_state(random_state)

    rates = np.array([*spurious_noise, test_spurious_noise])
    groups = np.repeat(np.arange(len(rates)), n_per_environment)
    y = rng.randint(2, size=len(groups))
    X = 2.0 * np.column_stack([flip(y, invariant_noise, rng), flip(y, rates[groups], rng)]) - 1

    patterns = np.array([[-1.0, -1.0], [-1.0, 1.0], [1.0, -1.0], [1.0, 1.0]])
    train = groups < len(spurious_noise)
    return Bunch(
        X=X[train],
        y=y[train],
        groups=groups[train],
        X_test=X[~train],
        y_test=y[~train],
        spurious=np.array([False, True]),
        patterns=patterns,
        invariant_proba=np.where(patterns[:, 0] > 0, 1 - invariant_noise, invariant_noise),
    )
