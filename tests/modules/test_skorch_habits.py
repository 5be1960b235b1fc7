"""Optimisers, callbacks, nested parameters and warm starts, in every family."""

import json
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics import accuracy_score, log_loss
from sklearn.model_selection import GridSearchCV
from skorch import callbacks
from torch import nn

from skunderspec._nn.user_modules import run_module
from skunderspec.datasets import make_two_bit
from skunderspec.exceptions import DataScaleWarning
from tests import cases
from tests.cases import each, fit, fitted_output, output, site_data

pytestmark = [
    cases.QUIET,
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]
X, Y, SITES = site_data()
X_VAL, Y_VAL, SITES_VAL = site_data(90, n_sites=2, seed=1)
FAMILIES = [cases.CLOVE, cases.REGRESSOR, cases.IRM, cases.ENSEMBLE]
every_family = each(FAMILIES)


class Network(nn.Sequential):
    def __init__(self, width=4):
        super().__init__(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, 1))


class Recorder(callbacks.Callback):
    def __init__(self):
        self.rates_, self.norms_, self.n_stages_ = [], [], 0

    def on_train_begin(self, net, **_):
        self.n_stages_ += 1

    def on_epoch_begin(self, net, **_):
        self.rates_.append(net.optimizer_.param_groups[0]["lr"])

    def on_grad_computed(self, net, named_parameters, **_):
        self.norms_.append(float(torch.cat([p.grad.flatten() for _, p in named_parameters]).norm()))


def plain(**settings):
    return cases.CLOVE.make(penalty_weight=0, **settings)


@every_family
def test_the_optimiser_gets_its_arguments_and_every_step_is_counted(case, steps):
    model = case.make(optimizer=torch.optim.SGD, learning_rate_init=0.01)
    fit(clone(model.set_params(optimizer__momentum=0.9)), X, Y, SITES)
    assert {(type(o), o.defaults["momentum"]) for o, _ in steps} == {(torch.optim.SGD, 0.9)}
    steps.clear()
    assert fit(model, X, Y, SITES).n_iter_ == len(steps)


def test_sgd_takes_the_steps_of_a_loop_written_by_hand():
    module, x, y = Network().double(), torch.tensor(X), torch.tensor(Y).double()
    module = fit(plain(module=module, max_iter=100), X, Y, SITES).module_  # so it is not restarted
    settings = {"optimizer": torch.optim.SGD, "learning_rate_init": 0.3, "max_iter": 10}
    model = fit(plain(module=module, **settings), X, Y, SITES)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.3)
    for _ in range(10):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(module(x)[:, 0], y).backward()
        optimizer.step()
    assert_allclose(model.decision_function(X), module(x)[:, 0].detach(), atol=0.02)


@every_family
def test_a_scheduler_replaces_the_annealing(case):
    recorder, halve = Recorder(), callbacks.LRScheduler("StepLR", step_size=1, gamma=0.5)
    model = case.make(callbacks=[halve, recorder], learning_rate_init=0.01, max_iter=100)
    fit(model, X, Y, SITES)
    assert recorder.rates_[:4] == [0.01, 0.005, 0.0025, 0.00125]
    assert b"Adam" not in pickle.dumps(model)


def test_without_a_scheduler_the_rate_falls_unless_a_callback_sets_it():
    class SetRate(callbacks.Callback):
        def on_epoch_end(self, net, **_):
            net.optimizer_.param_groups[0]["lr"] = 0.3

    for others, expected in [([], [0.01, 0.01, 0.01, 0.005]), ([SetRate], [0.01, 0.3, 0.3, 0.3])]:
        recorder = Recorder()
        fit(plain(callbacks=[*others, recorder], max_iter=100), X, Y, SITES)
        assert recorder.rates_ == expected


@every_family
def test_gradients_are_clipped(case):
    recorder = Recorder()
    model = case.make(callbacks=[("clip", callbacks.GradientNormClipping(1)), recorder])
    fit(model.set_params(callbacks__clip__gradient_clip_value=1e-3), X, Y, SITES)
    assert max(recorder.norms_) == pytest.approx(1e-3, rel=1e-3)


@every_family
def test_a_callback_that_only_watches_changes_nothing(case):
    watched, unwatched = (
        fitted_output(case.make(batch_size=60, callbacks=watchers), X, Y, SITES)
        for watchers in ([Recorder(), callbacks.ProgressBar()], None)
    )
    assert_array_equal(watched, unwatched)


@every_family
@pytest.mark.parametrize("given", [None, (X_VAL, Y_VAL), (X_VAL, Y_VAL, SITES_VAL)])
def test_skorch_stops_early_on_held_out_rows(case, given):
    stop = callbacks.EarlyStopping(patience=1, threshold=10, threshold_mode="abs")
    model = fit(case.make(callbacks=[stop], max_iter=100), X, Y, SITES, validation_data=given)
    assert [record["step"] for record in model.history_ if "valid_loss" in record][-1] == 50


def test_the_validation_loss_and_scores_are_those_of_the_users_rows(capsys):
    scoring = [callbacks.EpochScoring(name) for name in ("accuracy", "roc_auc")]
    model = plain(callbacks=[*scoring, callbacks.PrintLog()], alpha=0, max_iter=50)
    last = fit(model, X, Y, SITES, validation_data=(X_VAL, Y_VAL)).history_[-1]
    assert last["valid_loss"] == pytest.approx(log_loss(Y_VAL, model.predict_proba(X_VAL)), 1e-4)
    assert last["accuracy"] == accuracy_score(Y_VAL, model.predict(X_VAL))
    assert "roc_auc" in capsys.readouterr().out


@pytest.mark.parametrize("penalty", ["irm", "vrex", "group_dro", "coral"])
def test_validation_rows_may_come_from_other_environments(penalty):
    model = cases.IRM.make(penalty=penalty, module=Network, early_stopping=True)
    fit(model, X, Y, SITES, validation_data=(X_VAL, Y_VAL, SITES_VAL + 7))
    loss = log_loss(Y_VAL, model.predict_proba(X_VAL))
    assert model.history_[-1]["validation_loss"] >= loss - 1e-5


@every_family
@pytest.mark.parametrize(
    ("given", "message"),
    [(X_VAL, r"must be \(X, y\)"), ((X_VAL, Y), "90"), ((X_VAL[:, :3], Y_VAL), "3 features")],
)
def test_bad_validation_data_is_explained(case, given, message):
    with pytest.raises(ValueError, match=message):
        fit(case.make(), X, Y, SITES, validation_data=given)


@every_family
@pytest.mark.parametrize("module", [None, Network])
def test_validation_rows_that_missed_the_scaler_draw_a_warning(case, module):
    with pytest.warns(DataScaleWarning, match="validation_data is on another scale.*yourself"):
        fit(case.make(module=module), X, Y, SITES, validation_data=(50 * X_VAL + 100, Y_VAL))


def test_a_checkpoint_holds_the_modules_weights(tmp_path):
    saver = callbacks.Checkpoint(dirname=str(tmp_path), load_best=True)
    model = plain(module=Network, callbacks=[saver], max_iter=75)
    fit(model, X, Y, SITES, validation_data=(X_VAL, 1 - Y_VAL))  # so the first epoch is the best
    torch.testing.assert_close(torch.load(tmp_path / "params.pt"), model.module_.state_dict())
    assert len(json.loads((tmp_path / "history.json").read_text())) == 1
    assert model.n_iter_ == 75


@pytest.mark.parametrize("saver", [callbacks.TrainEndCheckpoint, callbacks.Checkpoint])
def test_a_regressors_checkpoint_is_in_the_units_of_y(saver, tmp_path):
    options = {"load_best": True} if saver is callbacks.Checkpoint else {}
    saver = saver(dirname=str(tmp_path), fn_prefix="", **options)
    model = cases.REGRESSOR.make(module=Network, callbacks=[saver], max_iter=30)
    fit(model, X, 130 + 40 * X[:, 0], SITES)
    (module := Network()).load_state_dict(torch.load(tmp_path / "params.pt"))
    assert_allclose(module(torch.tensor(X).float()).detach()[:, 0], model.predict(X), rtol=1e-5)
    assert model.predict(X).mean() == pytest.approx(130 + 40 * X[:, 0].mean(), abs=15)


def test_the_last_checkpoint_holds_the_shift_for_a_rare_class(tmp_path):
    saver = callbacks.TrainEndCheckpoint(dirname=str(tmp_path), fn_prefix="")
    model = cases.IRM.make(module=Network, callbacks=[saver], learning_rate_init=0.5)
    fit(model, X, Y * (np.arange(len(Y)) < 18), SITES)
    torch.testing.assert_close(torch.load(tmp_path / "params.pt"), model.module_.state_dict())


def test_the_ensemble_refuses_a_checkpoint_of_many_modules(tmp_path):
    saver = callbacks.TrainEndCheckpoint(dirname=str(tmp_path))
    with pytest.raises(ValueError, match="Remove it from callbacks"):
        fit(cases.ENSEMBLE.make(module=Network, callbacks=[saver]), X, Y, SITES)


@every_family
@pytest.mark.parametrize("layer", [0, 2])
@pytest.mark.parametrize("by_rate", [False, True])
def test_a_layer_frozen_as_in_skorch_does_not_move(case, layer, by_rate):
    model, pattern = case.make(module=(module := Network()), max_iter=2), f"{layer}.*"
    if by_rate:
        model.set_params(optimizer__param_groups=[(pattern, {"lr": 0})])
    else:
        model.set_params(callbacks=[callbacks.Freezer(pattern)])
    fit(model, X, Y, SITES)
    trained = (model.member(1) if case is cases.ENSEMBLE else model).module_
    torch.testing.assert_close(trained[layer].state_dict(), module[layer].state_dict())
    assert not torch.equal(trained[2 - layer].weight, module[2 - layer].weight)
    assert all(weight.requires_grad for weight in module.parameters())


def test_patterns_see_the_users_names_in_every_member(steps):
    model = cases.ENSEMBLE.make(module=Network, max_iter=1)
    fit(model.set_params(optimizer__param_groups=[("0.weight", {"lr": 0.3})]), X, Y, SITES)
    assert [w.shape for w in steps[-1][0].param_groups[0]["params"]] == [(4, 6)] * 2


def test_trials_leave_a_frozen_layer_alone():
    module, data = (
        nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 1)),
        make_two_bit(500, random_state=0),
    )
    model = cases.CLOVE.make(module=module, penalty_weight="auto", max_iter=25)
    fit(model.set_params(callbacks=[callbacks.Freezer("0.*")]), data.X, data.y, data.groups)
    assert torch.equal(model.module_[0].weight, module[0].weight)


def test_a_frozen_lstm_runs_as_cudnn_needs_and_without_dropout():
    lstm, modes = nn.LSTM(6, 3, 2, dropout=0.5).requires_grad_(False).eval(), []
    x = torch.tensor(X).float()
    expected = lstm(x)[0]
    lstm.register_forward_pre_hook(lambda layer, _: modes.append(layer.training))
    torch.testing.assert_close(run_module(lstm, x), expected)
    assert (modes, lstm.training, lstm.dropout) == ([True], False, 0.5)


@pytest.mark.parametrize("as_class", [False, True])
def test_a_callbacks_parameters_reach_it_and_leave_the_users_object_alone(as_class):
    stop = callbacks.EarlyStopping if as_class else callbacks.EarlyStopping(monitor="train_loss")
    nested = {"monitor": "valid_loss", "patience": 1, "threshold": 10, "threshold_mode": "abs"}
    model = plain(callbacks=[("es", stop)], max_iter=100)
    model.set_params(**{f"callbacks__es__{name}": value for name, value in nested.items()})
    assert fit(model, X, Y, SITES).n_iter_ == 50
    assert as_class or (stop.monitor, stop.patience) == ("train_loss", 5)


def test_early_stopping_as_a_class_gets_held_out_rows_and_adam_takes_foreach(steps):
    model = plain(callbacks=[callbacks.EarlyStopping]).set_params(optimizer__foreach=True)
    assert "valid_loss" in fit(model, X, Y, SITES).history_[-1]
    assert steps[-1][0].defaults["foreach"]


@every_family
def test_ctrl_c_inside_a_callback_interrupts(case):
    def interrupted(net, X, y):
        raise KeyboardInterrupt

    watchers = [callbacks.EarlyStopping(), callbacks.EpochScoring(interrupted)]
    with pytest.raises(KeyboardInterrupt):
        fit(case.make(callbacks=watchers), X, Y, SITES)


@every_family
def test_a_search_tunes_the_module(case, routing):
    search = GridSearchCV(case.make(module=Network), {"module__width": [3, 5]}, cv=2)
    best = search.fit(X, Y, **({} if case is cases.ENSEMBLE else {"groups": SITES})).best_estimator_
    width = search.best_params_["module__width"]
    assert pickle.loads(pickle.dumps(best)).get_params()["module__width"] == width
    assert (best.member(0) if case is cases.ENSEMBLE else best).module_[0].out_features == width


@every_family
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"module": Network, "module__depth": 2}, "depth"),
        ({"module__width": 2}, "module is None"),
        ({"callbacks__stop__patience": 2}, "no callback has that name"),
        ({"hidden_layer_sizes": (65536, 65536)}, "Lower hidden_layer_sizes"),
        ({"optimizer": torch.optim.SGD, "optimizer__betas": 1}, "betas"),
    ],
)
def test_a_wrong_nested_parameter_is_named(case, settings, message):
    with pytest.raises(ValueError, match=message):
        fit(case.make().set_params(**settings), X, Y, SITES)


@every_family
@pytest.mark.parametrize("module", [None, Network])
def test_a_warm_start_continues_from_the_weights(case, module):
    model = fit(case.make(module=module, warm_start=True, batch_size=60), X, Y, SITES)
    # An ensemble combines its members anew on the rows of each fit.
    predict = getattr(model, "predict_proba_members", lambda rows: output(model, rows))
    before, n_steps = predict(X), model.n_iter_
    model.set_params(learning_rate_init=1e-12, max_iter=1)
    fit(model, X_VAL, Y_VAL, SITES_VAL)
    assert_allclose(predict(X), before, atol=1e-4)
    assert model.n_iter_ > n_steps


def test_a_warm_start_keeps_what_auto_resolved_and_learns_more(steps):
    model = cases.IRM.make(penalty="vrex", warm_start=True, solver="adam", max_iter=5)
    first = fit(model, X, Y, SITES)._plan, log_loss(Y, model.predict_proba(X))
    fit(model.set_params(solver="auto"), 2 * X, Y, SITES)
    assert model._plan == first[0]
    assert log_loss(Y, model.predict_proba(X)) < first[1]
    assert len({id(optimizer) for optimizer, _ in steps}) == 2


@every_family
def test_a_warm_start_refuses_other_layers_and_keeps_the_model(case):
    model = fit(case.make(module=Network, warm_start=True), X, Y, SITES)
    before = output(model, X)
    with pytest.raises(ValueError, match="warm_start=False"):
        fit(model.set_params(module__width=9), X, Y, SITES)
    assert_array_equal(output(model, X), before)


def test_a_warm_start_keeps_the_classes():
    labels = np.array(list("abc"))[SITES]
    model = fit(plain(warm_start=True), X, labels, SITES)
    assert fit(model, X[SITES > 0], labels[SITES > 0], Y[SITES > 0]).classes_.tolist() == [*"abc"]
    with pytest.raises(ValueError, match="'z'"):
        fit(model, X, np.where(Y, labels, "z"), SITES)
