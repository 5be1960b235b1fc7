"""Tasks with a known shortcut, cut from real rows that have a label and a second attribute."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Bunch, check_random_state

from skunderspec._parameters import NONE, RANDOM_STATE, Rule, check_parameter
from skunderspec._rows import count_rows, take_rows
from skunderspec._validation import encode_groups, quote
from skunderspec.datasets._two_bit import PROBABILITIES, PROBABILITY

_PAIRS = NONE | Rule("a dict from class to attribute value", lambda v: isinstance(v, Mapping))
_MIN_CELL = 13  # the fewest rows of which the smallest part, 8%, is still one row


class _Cells:
    """The rows of each (class, attribute value), shuffled and cut to one size.

    ``rows[k, k]`` is the cell in which class ``k`` meets the value that it is tied to.
    """

    def __init__(
        self, X: Any, y: ArrayLike, attribute: ArrayLike, pairs: Mapping | None, random_state: Any
    ) -> None:
        check_parameter("pairs", pairs, _PAIRS)
        check_parameter("random_state", random_state, RANDOM_STATE)
        self.X, self.rng = X, check_random_state(random_state)
        classes, labels = encode_groups(y, count_rows(X), "y")
        values, codes = encode_groups(attribute, count_rows(X), "attribute")
        self.y, self.attribute = classes[labels], values[codes]
        tied = _tied_values(classes, values, pairs)
        self.pairs = dict(zip(classes.tolist(), values[tied].tolist(), strict=True))
        cells = {
            (label, code): np.flatnonzero((labels == label) & (codes == code))
            for label in range(len(classes))
            for code in tied
        }
        label, code = min(cells, key=lambda cell: len(cells[cell]))
        size = len(cells[label, code])
        if size < _MIN_CELL:
            raise ValueError(
                f"Only {size} rows have the class {quote([classes[label]])} and the attribute "
                f"{quote([values[code]])}. Every class needs at least {_MIN_CELL} rows with each "
                "value of the attribute. Merge or drop rare classes and values."
            )
        shuffled = [self.rng.permutation(cell)[:size] for cell in cells.values()]
        self.rows = np.reshape(shuffled, (len(classes), len(classes), size))

    def split(self, shares: Sequence[float]) -> list[np.ndarray]:
        """Parts of every cell. What the shares leave over is one more part."""
        ends = np.rint(np.cumsum(shares) * self.rows.shape[2]).astype(int)
        return np.split(self.rows, ends, axis=2)

    def draw(self, part: np.ndarray, agreement: float | None) -> np.ndarray:
        """As many rows of a part as have this agreement, shuffled. None takes them all."""
        n_classes, _, size = part.shape
        share = np.ones((n_classes, n_classes))
        if agreement is not None:
            share[:] = (1 - agreement) / (n_classes - 1)
            np.fill_diagonal(share, agreement)
        counts = np.rint(size * share / share.max()).astype(int)
        return self.rng.permutation(part[np.arange(size) < counts[..., None]])

    def columns(self, suffix: str, rows: np.ndarray) -> dict[str, Any]:
        return {
            f"X{suffix}": take_rows(self.X, rows),
            f"y{suffix}": self.y[rows],
            f"attribute{suffix}": self.attribute[rows],
        }


def _tied_values(classes: np.ndarray, values: np.ndarray, pairs: Mapping | None) -> np.ndarray:
    """For each class, the position of its attribute value."""
    if len(classes) != len(values) or len(classes) < 2:
        raise ValueError(
            f"y has {len(classes)} classes and attribute has {len(values)} values. Each of at "
            "least two classes is tied to one value, so merge or drop some to make them as many."
        )
    if pairs is None:
        return np.arange(len(values))
    if set(pairs) != set(classes.tolist()) or set(pairs.values()) != set(values.tolist()):
        raise ValueError(
            f"pairs must tie each class ({quote(classes)}) to its own value of the attribute "
            f"({quote(values)}); got {pairs!r}."
        )
    return np.array([values.tolist().index(pairs[label]) for label in classes.tolist()])


def make_confounded(
    X: Any,
    y: ArrayLike,
    attribute: ArrayLike,
    *,
    agreement: float | None = 1.0,
    target_agreement: float | None = None,
    pairs: Mapping | None = None,
    random_state: int | np.random.RandomState | None = None,
) -> Bunch:
    """Cut your own rows into a task in which an attribute is a shortcut to the label.

    Each class is tied to one value of the attribute, such as a style of drawing or a scanner. A
    row *agrees* if it has its class's value. By default every training row agrees, so a model can
    use the attribute in place of the label. In the test rows the two are independent.

    A *cell* holds the rows of one class and one value. The cells are shuffled, cut to the size of
    the smallest, and split into 42% for training, 8% for validation, 30% unlabeled and 20% for
    testing. No row is in two parts.

    Parameters
    ----------
    X : array-like, data frame, sparse matrix or list, with n_samples rows
        The rows, such as embeddings or texts. The result keeps their container.
    y : array-like of shape (n_samples,)
        The classes.
    attribute : array-like of shape (n_samples,)
        The would-be shortcut. It has as many values as there are classes, and each cell needs at
        least 13 rows.
    agreement : float or None, default=1.0
        The share of the training and validation rows that agree. None takes all cells alike.
    target_agreement : float or None, default=None
        The same for the unlabeled and the test rows. If it equals ``agreement``, there is no
        shift, which shows whether a method raises a false alarm.
    pairs : dict or None, default=None
        The value that each class is tied to. None pairs them in sorted order.
    random_state : int, RandomState or None, default=None
        Seed of the split, which does not depend on the two agreements.

    Returns
    -------
    data : :class:`~sklearn.utils.Bunch`
        X, y, attribute
            The training rows.
        X_val, y_val, attribute_val
            Validation rows, drawn like the training rows.
        X_unlabeled, y_unlabeled, attribute_unlabeled
            Rows drawn like the test rows. Their labels stand in for labelling a few of them.
        X_test, y_test, attribute_test
            The test rows.
        X_balanced, y_balanced, attribute_balanced
            The training part of all cells. A model fitted on it shows what can be reached
            without the shortcut.
        pairs : dict
            The value that each class is tied to.

    See Also
    --------
    make_confounded_environments : The shortcut is stronger in one environment than in another.

    Examples
    --------
    The label is whether a digit is odd, and half of the images are made paler.

    >>> import numpy as np
    >>> from sklearn.datasets import load_digits
    >>> from sklearn.linear_model import RidgeClassifier
    >>> from skunderspec.datasets import make_confounded
    >>> X, digit = load_digits(return_X_y=True)
    >>> pale = np.arange(len(X)) < 900
    >>> data = make_confounded(X + pale[:, None], digit % 2, pale, random_state=0)
    >>> model = RidgeClassifier().fit(data.X, data.y)
    >>> print(f"{model.score(data.X_val, data.y_val):.2f}")
    1.00
    >>> print(f"{model.score(data.X_test, data.y_test):.2f}")
    0.50
    """
    check_parameter("agreement", agreement, NONE | PROBABILITY)
    check_parameter("target_agreement", target_agreement, NONE | PROBABILITY)
    cells = _Cells(X, y, attribute, pairs, random_state)
    train, validation, unlabeled, test = cells.split([0.42, 0.08, 0.3])
    return Bunch(
        **cells.columns("", cells.draw(train, agreement)),
        **cells.columns("_val", cells.draw(validation, agreement)),
        **cells.columns("_unlabeled", cells.draw(unlabeled, target_agreement)),
        **cells.columns("_test", cells.draw(test, target_agreement)),
        **cells.columns("_balanced", cells.draw(train, None)),
        pairs=cells.pairs,
    )


def make_confounded_environments(
    X: Any,
    y: ArrayLike,
    attribute: ArrayLike,
    *,
    agreement: Sequence[float] = (0.99, 0.9),
    pairs: Mapping | None = None,
    random_state: int | np.random.RandomState | None = None,
) -> Bunch:
    """Cut your own rows into environments in which a shortcut differs in strength.

    Cells and agreement are as in :func:`make_confounded`. A fifth of each cell is for testing, and
    the environments share the rest equally. Each keeps as many of its rows as its agreement
    allows.

    Parameters
    ----------
    X : array-like, data frame, sparse matrix or list, with n_samples rows
        The rows, such as embeddings or texts. The result keeps their container.
    y : array-like of shape (n_samples,)
        The classes.
    attribute : array-like of shape (n_samples,)
        The would-be shortcut, with as many values as there are classes.
    agreement : sequence of float, default=(0.99, 0.9)
        For each environment, the share of its rows that have their class's value. Equal shares
        give environments that do not differ.
    pairs : dict or None, default=None
        The value that each class is tied to. None pairs them in sorted order.
    random_state : int, RandomState or None, default=None
        Seed of the split.

    Returns
    -------
    data : :class:`~sklearn.utils.Bunch`
        X, y, attribute, groups
            The training rows, and the environment of each, from 0.
        X_test, y_test, attribute_test
            The test rows, as many from each cell. The accuracy in the worst cell shows how much a
            model leans on the shortcut.
        pairs : dict
            The value that each class is tied to.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skunderspec.datasets import make_confounded_environments
    >>> X, digit = load_digits(return_X_y=True)
    >>> data = make_confounded_environments(X, digit % 2, digit < 5, random_state=0)
    >>> agrees = data.y == data.attribute
    >>> print(agrees[data.groups == 0].mean().round(2), agrees[data.groups == 1].mean().round(2))
    0.99 0.9
    """
    check_parameter("agreement", agreement, PROBABILITIES)
    cells = _Cells(X, y, attribute, pairs, random_state)
    *parts, test = cells.split([0.8 / len(agreement)] * len(agreement))
    drawn = [cells.draw(part, share) for part, share in zip(parts, agreement, strict=True)]
    if not all(map(len, drawn)):
        raise ValueError(
            f"The smallest cell has {cells.rows.shape[2]} rows, too few for {len(agreement)} "
            "environments. Ask for fewer."
        )
    return Bunch(
        **cells.columns("", np.concatenate(drawn)),
        groups=np.repeat(np.arange(len(drawn)), list(map(len, drawn))),
        **cells.columns("_test", cells.draw(test, None)),
        pairs=cells.pairs,
    )
