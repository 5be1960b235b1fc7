import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

from skunderspec.datasets import make_confounded, make_confounded_environments

PARTS = ["", "_val", "_unlabeled", "_test"]


def rows_with_ids(n_classes=2, smallest=500):
    """X holds each row's position. The cells differ in size."""
    cells = np.repeat(np.arange(n_classes**2), smallest + 30 * np.arange(n_classes**2))
    return np.arange(len(cells))[:, None], cells // n_classes, cells % n_classes


def counts(data, part):
    return pd.crosstab(data[f"y{part}"], data[f"attribute{part}"]).to_numpy()


@pytest.mark.parametrize("n_classes", [2, 4])
def test_training_rows_agree_and_target_rows_fill_every_cell(n_classes):
    X, y, attribute = rows_with_ids(n_classes)
    data = make_confounded(X, y, attribute, random_state=0)
    assert (counts(data, "") == 210 * np.eye(n_classes)).all()
    assert (counts(data, "_val") == 40 * np.eye(n_classes)).all()
    for part, size in [("_unlabeled", 150), ("_test", 100), ("_balanced", 210)]:
        assert (counts(data, part) == size).all()
        assert (y[data[f"X{part}"][:, 0]] == data[f"y{part}"]).all()
        assert (attribute[data[f"X{part}"][:, 0]] == data[f"attribute{part}"]).all()


def test_no_row_is_in_two_parts_and_the_bound_sees_no_held_out_row():
    data = make_confounded(*rows_with_ids(), random_state=0)
    for parts in (PARTS, ["_balanced", *PARTS[1:]]):
        ids = np.concatenate([data[f"X{part}"][:, 0] for part in parts])
        assert len(set(ids)) == len(ids)


@pytest.mark.parametrize(("share", "expected"), [(None, 0.5), (1.0, 1), (0.8, 0.8), (0.2, 0.2)])
def test_equal_agreements_give_no_shift(share, expected):
    data = make_confounded(*rows_with_ids(), agreement=share, target_agreement=share)
    for part in PARTS:
        agreement = np.mean(data[f"y{part}"] == data[f"attribute{part}"])
        assert agreement == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("agreement", [(0.99, 0.9), (0.9, 0.7, 0.1)])
def test_each_environment_has_its_agreement(n_classes, agreement):
    data = make_confounded_environments(*rows_with_ids(n_classes), agreement=agreement)
    found = pd.Series(data.y == data.attribute).groupby(data.groups).mean()
    assert found.to_numpy() == pytest.approx(agreement, abs=0.005)
    assert (counts(data, "_test") == 100).all()
    ids = np.r_[data.X[:, 0], data.X_test[:, 0]]
    assert len(set(ids)) == len(ids)


def test_named_classes_are_tied_as_asked():
    X, y, attribute = rows_with_ids()
    y, attribute = np.array(["cat", "dog"])[y], np.array(["art", "photo"])[attribute]
    assert make_confounded(X, y, attribute).pairs == {"cat": "art", "dog": "photo"}
    data = make_confounded(X, y, attribute, pairs={"cat": "photo", "dog": "art"})
    assert set(zip(data.y, data.attribute, strict=True)) == {("cat", "photo"), ("dog", "art")}


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda X: pd.DataFrame(X, index=X[::-1, 0]), pd.DataFrame.to_numpy),
        (pl.DataFrame, pl.DataFrame.to_numpy),
        (sparse.coo_array, sparse.csr_array.toarray),
        (np.ndarray.tolist, np.array),
    ],
)
def test_the_container_is_kept_and_changes_nothing(wrap, unwrap):
    X, y, attribute = rows_with_ids()
    expected = make_confounded(X, y, attribute, random_state=0).X
    assert (unwrap(make_confounded(wrap(X), y, attribute, random_state=0).X) == expected).all()


def test_bad_input_is_named():
    X, y, attribute = rows_with_ids()
    with pytest.raises(ValueError, match="2 classes and attribute has 3 values"):
        make_confounded(X, y, X[:, 0] % 3)
    with pytest.raises(ValueError, match="Only 0 rows have the class 0 and the attribute 1"):
        make_confounded(X, y, y)
    with pytest.raises(ValueError, match="pairs must tie each class"):
        make_confounded(X, y, attribute, pairs={0: 1, 1: 1})
    with pytest.raises(ValueError, match="attribute has shape"):
        make_confounded(X, y, attribute[1:])
    with pytest.raises(ValueError, match="too few for 1000 environments"):
        make_confounded_environments(X, y, attribute, agreement=[0.9] * 1000)
