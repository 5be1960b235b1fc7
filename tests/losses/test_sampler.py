import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skunderspec.losses import EnvironmentBatchSampler


@given(st.lists(st.integers(1, 30), min_size=1, max_size=4), st.integers(2, 9), st.integers(0, 99))
def test_batches_are_balanced_and_use_every_row_equally_often(sizes, per_environment, seed):
    groups = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(sizes)), sizes))
    sampler = EnvironmentBatchSampler(groups, per_environment * len(sizes), random_state=seed)
    batches = [batch for _ in range(3) for batch in sampler]
    assert len(batches) == 3 * len(sampler)
    for batch in batches:
        assert len(set(batch)) == len(batch)
        assert np.bincount(groups[batch]).tolist() == np.minimum(sizes, per_environment).tolist()
    uses = np.bincount(np.concatenate(batches), minlength=len(groups))
    assert all(np.ptp(uses[groups == group]) <= 1 for group in range(len(sizes)))


def test_a_seed_repeats_and_epochs_differ():
    first, second = (EnvironmentBatchSampler([*"ab"] * 20, 8, random_state=0) for _ in range(2))
    epoch = list(first)
    assert epoch == list(second) != list(first)


def test_too_small_a_batch_is_refused():
    with pytest.raises(ValueError, match=r"For 3 environments, batch_size .* at least 6"):
        EnvironmentBatchSampler([0, 1, 2] * 5, 4)
