"""A seed fixes the result, and no fit disturbs anything outside the estimator."""

import copy
import pickle

import numpy as np
import pytest
import sklearn
import torch
from joblib import parallel_config
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.utils.parallel import Parallel, delayed
from torch import nn

from skunderspec import datasets
from skunderspec.manifold import intrinsic_dimension
from skunderspec.shortcuts import find_shortcuts
from tests import cases
from tests.cases import each, fitted_output, unstable_data

pytestmark = cases.QUIET
DATA = unstable_data(240)


def small_module():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 1))


def global_state():
    return (
        pickle.dumps(np.random.get_state()),  # noqa: NPY002
        torch.get_rng_state().tolist(),
        (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        sklearn.get_config(),
        np.geterr(),
    )


@each(cases.EVERY)
def test_equal_results_and_untouched_globals(case):
    before = global_state()
    assert_array_equal(fitted_output(case.make(), *DATA), fitted_output(case.make(), *DATA))
    assert global_state() == before


def draw_with_the_global_seed(seed, draw):
    before = np.random.get_state()  # noqa: NPY002
    try:
        np.random.seed(seed)  # noqa: NPY002
        return draw()
    finally:
        np.random.set_state(before)  # noqa: NPY002


ROWS = np.arange(240)
UNSEEDED = {
    "collages": lambda: datasets.make_collages(n_samples=20, n_test=5, rotate=True).X,
    "colored digits": lambda: datasets.make_colored_digits(50).X,
    "confounded": lambda: datasets.make_confounded(DATA[0], ROWS % 2, ROWS < 120).X,
    "environments": lambda: datasets.make_confounded_environments(DATA[0], ROWS % 2, ROWS < 120).X,
    "classification": lambda: datasets.make_linear_gaussian_classification(20).X,
    "regression": lambda: datasets.make_linear_gaussian_regression(20).X,
    "cues": lambda: datasets.make_redundant_cues(20).X,
    "questions": lambda: datasets.make_region_questions(20).X,
    "two bits": lambda: datasets.make_two_bit(20).X,
    "dimension": lambda: intrinsic_dimension(DATA[0], max_samples=50, random_state=None),
    "vae": lambda: fitted_output(cases.VAE.make(random_state=None), *DATA),
    "reweighted": lambda: cases.fit(
        cases.REWEIGHTED.make(random_state=None), *DATA
    ).shortcuts_.table["gain"],
    "shortcuts": lambda: find_shortcuts(*DATA[:2]).table["gain"],
    "hospitals": lambda: datasets.make_hospitals(5).X["pulse"],
}


@pytest.mark.parametrize("name", UNSEEDED)
def test_without_a_seed_of_its_own_numpys_global_seed_decides(name):
    first, again, other = (draw_with_the_global_seed(seed, UNSEEDED[name]) for seed in (0, 0, 1))
    assert_array_equal(first, again)
    assert not np.array_equal(first, other)


@each(cases.NETWORKS)
def test_another_seed_gives_another_network(case):
    first, second = (fitted_output(case.make(random_state=seed), *DATA) for seed in (0, 1))
    assert not np.array_equal(first, second)


@each(cases.NETWORKS)
def test_fitting_works_where_gradients_are_switched_off(case):
    expected = fitted_output(case.make(), *DATA)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert_array_equal(fitted_output(case.make(), *DATA), expected)


@pytest.mark.parametrize(
    ("case", "changes"),
    [(case, {}) for case in cases.NETWORKS]
    + [(case, {"module": small_module}) for case in cases.SUPERVISED_NETWORKS],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else str(value),
)
def test_threads_give_the_serial_result(case, changes):
    jobs = [delayed(fitted_output)(case.make(random_state=s, **changes), *DATA) for s in range(3)]
    serial = Parallel(n_jobs=1)(jobs)
    with parallel_config(backend="threading"):
        assert_array_equal(Parallel(n_jobs=2)(jobs), serial)


@each([cases.CLOVE, cases.REWEIGHTED])
def test_threads_give_the_serial_result_where_a_shortcut_is_found(case):
    data = datasets.make_two_bit(1500, spurious_noise=(0.02, 0.3), random_state=0)

    def probabilities(seed):
        model = type(case.make())(random_state=seed).fit(data.X, data.y, groups=data.groups)
        assert model.shortcut_found_
        return model.predict_proba(data.patterns)

    before, serial = global_state(), [probabilities(seed) for seed in (0, 1)]
    with parallel_config(backend="threading"):
        assert_array_equal(Parallel(n_jobs=2)(map(delayed(probabilities), (0, 1))), serial)
    assert global_state() == before


@each(cases.SUPERVISED_NETWORKS)
def test_no_weights_leak_through_a_module_instance(case):
    module = small_module()
    original, before = copy.deepcopy(module), global_state()
    estimator = case.make(module=module)
    first = fitted_output(estimator, *DATA)
    for again in (clone(estimator), estimator, case.make(module=original)):
        assert_array_equal(fitted_output(again, *DATA), first)
    torch.testing.assert_close(module.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert module.training
    assert global_state() == before
