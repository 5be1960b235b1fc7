import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, softmax

from skunderspec._nn.batching import Rows
from skunderspec._nn.rare_classes import rare_class_shifts


def rows_of(y):
    return Rows(np.zeros((len(y), 1)), np.arange(len(y)), {"y": y, "weight": np.ones(len(y))})


@pytest.mark.parametrize("max_rows", [2000, 100_000])
def test_shifts_undo_a_wrong_intercept_and_leave_a_right_one(max_rows):
    rng = np.random.default_rng(0)
    logits = 1.5 * rng.normal(size=40_000) - 5
    y = (rng.random(len(logits)) < expit(logits)).astype(int)
    members = np.stack([logits, logits + 2])[..., None]
    shifts = rare_class_shifts(lambda at: members[:, at], rows_of(y), 2, max_rows)
    assert_allclose(shifts, [[0], [-2]], atol=0.2)


def test_every_class_gets_its_rate_unless_none_is_rare():
    y, logits = (
        np.repeat([0, 1, 2], [10, 290, 700]),
        np.random.default_rng(0).normal(size=(1000, 3)),
    )
    shifts = rare_class_shifts(logits.__getitem__, rows_of(y), 3)
    assert_allclose(softmax(logits + shifts, axis=1).mean(axis=0), [0.01, 0.29, 0.7], rtol=2e-3)
    assert rare_class_shifts(logits.__getitem__, rows_of(np.arange(1000) % 3), 3) is None
