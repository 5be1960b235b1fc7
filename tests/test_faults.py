"""Bad parameters, failures and Ctrl-C give clear errors and leave nothing half done."""

import re
import signal

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.utils import estimator_html_repr
from torch.optim.optimizer import register_optimizer_step_post_hook

import skunderspec
from skunderspec.exceptions import TrainingDivergedError
from tests import cases
from tests.cases import each, fit, fitted_output, output, site_data

pytestmark = cases.QUIET
X, Y, SITES = site_data()


def test_the_cases_cover_every_estimator():
    assert {case.name for case in cases.EVERY} == set(skunderspec.__all__)


@each(cases.EVERY)
@pytest.mark.parametrize("value", [object(), "nonsense", np.nan, -2.5], ids=lambda v: repr(v)[:9])
def test_every_parameter_is_checked_and_named(case, value):
    for name in case.make().get_params(deep=False).keys() - {"pos_label"}:  # any label will do
        message = f"The {name} parameter of {case.name} must be .+; got {re.escape(repr(value))}"
        with pytest.raises(ValueError, match=message):
            fit(case.make(**{name: value}), X, Y, SITES)


@each(cases.EVERY)
def test_every_parameter_is_documented(case):
    estimator = case.make()
    headings = " ".join(re.findall(r"^ *(\w[\w, ]*) : ", estimator.__doc__, re.MULTILINE))
    assert set(estimator.get_params(deep=False)) <= set(re.findall(r"\w+", headings))


@pytest.fixture
def press_ctrl_c(monkeypatch):
    """Arms a real SIGINT, which arrives in the middle of whatever the estimator trains."""
    hooks = []

    def interrupt(*_, **__):
        signal.raise_signal(signal.SIGINT)

    def arm():
        hooks.append(register_optimizer_step_post_hook(interrupt))
        monkeypatch.setattr(LogisticRegression, "fit", interrupt)

    # A process that was started in the background ignores the signal.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield arm
    signal.signal(signal.SIGINT, handler)
    for hook in hooks:
        hook.remove()


@each([case for case in cases.EVERY if case is not cases.PCA])
def test_ctrl_c_propagates_and_changes_nothing(case, press_ctrl_c, monkeypatch):
    fresh, trained = case.make(), case.make()
    before = fitted_output(trained, X, Y, SITES)
    press_ctrl_c()
    for estimator in (fresh, trained):
        with pytest.raises(KeyboardInterrupt):
            fit(estimator, X[:, :4], 1 - Y, SITES)
    monkeypatch.undo()
    with pytest.raises(NotFittedError):
        output(fresh, X)
    assert_array_equal(output(trained, X), before)


@each(cases.EVERY)
def test_a_failed_fit_leaves_the_estimator_unfitted(case):
    estimator = case.make()
    with pytest.raises(ValueError, match="sample_weight"):
        fit(estimator, X, Y, SITES, sample_weight=-np.ones(len(Y)))
    with pytest.raises(NotFittedError):
        output(estimator, X)


class Overflowing(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * torch.inf


@each(cases.SUPERVISED_NETWORKS)
def test_a_loss_that_stops_being_finite_is_a_clear_error(case):
    estimator = case.make(module=Overflowing(6, 1))
    with pytest.raises(TrainingDivergedError, match="stopped being finite"):
        fit(estimator, X, Y, SITES)
    with pytest.raises(NotFittedError):
        output(estimator, X)


@each(cases.NETWORKS)
def test_an_absent_gpu_is_a_clear_error(case):
    with pytest.raises(ValueError, match=r"device='cuda:99'.*device='auto'"):
        fit(case.make(device="cuda:99"), X, Y, SITES)


@each(cases.EVERY)
def test_a_second_fit_owes_nothing_to_the_first(case):
    labels = SITES > 0 if case is cases.THRESHOLD else SITES
    used = fit(case.make(), pd.DataFrame(X[:, :4]).add_prefix("f"), labels, Y)
    assert_array_equal(fitted_output(used, X, Y, SITES), fitted_output(clone(used), X, Y, SITES))
    assert not hasattr(used, "feature_names_in_")


@each(cases.EVERY)
def test_names_stay_text_in_the_html_view(case):
    frame = pd.DataFrame(X).add_prefix("<img src=feature>")
    labels = Y if case is cases.REGRESSOR else np.array(["<img src=no>", "<img src=yes>"])[Y]
    sites = np.char.add("<img src=site>", SITES.astype(str))
    page = estimator_html_repr(fit(case.make(), frame, labels, sites))
    assert case.name in page
    assert "<img" not in page


@each(cases.EVERY)
def test_a_subclass_may_add_a_parameter(case):
    class Extended(type(case.make())):
        def __init__(self, note="", random_state=0):
            super().__init__(**case.settings)
            self.note, self.random_state = note, random_state

    found = fitted_output(clone(Extended(note="mine")), X, Y, SITES)
    assert_array_equal(found, fitted_output(case.make(), X, Y, SITES))
