from itertools import repeat

import numpy as np
import pytest
import sklearn
import torch
from sklearn.linear_model import LinearRegression

from skunderspec._nn.batching import Rows
from skunderspec._nn.mlp import MLP, mlp_outputs
from skunderspec._nn.runtime import make_generator, training_device
from skunderspec._nn.scaling import fit_scaling
from skunderspec._nn.settings import Settings
from skunderspec._nn.training import Trainer
from skunderspec.exceptions import TrainingDivergedError

CPU = torch.device("cpu")


def train(module, objective, batches, *, steps, device=CPU, settings=None, **options):
    trainer = Trainer(settings or Settings(), make_generator(0), device)
    trainer.run(module, objective, batches, stage="training", steps=steps, **options)
    return trainer.history


def regression_rows(n_rows=200, n_features=3, **options):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, n_features))
    y = X[:, 0] + rng.normal(size=n_rows)
    X[:, 0] = 1e6 * X[:, 0] + 1e8
    scaling = fit_scaling(X, np.ones(n_rows))
    return Rows(X, np.arange(n_rows), {"y": y}, scaling, dtype=torch.float64, **options)


def squared_error(module, batch):
    return {"error": (module(batch["x"])[:, 0] - batch["y"]).square().mean()}


def network(*sizes):
    return MLP(sizes, make_generator(0), dtype=torch.float64)


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize(("solver", "tolerance"), [("lbfgs", 1e-5), ("adam", 1e-2)])
def test_both_solvers_find_the_least_squares_fit(solver, tolerance, routing):
    rows, module = regression_rows(), network(3, 1)
    with sklearn.config_context(enable_metadata_routing=routing), torch.no_grad():
        train(
            module,
            squared_error,
            repeat(rows.whole()),
            steps=200,
            device=CPU,
            solver=solver,
            settings=Settings(tol=1e-9),
            learning_rate=0.05,
        )
    expected = LinearRegression(tol=0).fit(rows.X, rows.columns["y"]).predict(rows.X)
    outputs = mlp_outputs(*module.export(rows.scaling), rows.X)[:, 0]
    np.testing.assert_allclose(outputs, expected, atol=tolerance)


def test_history_holds_each_term_and_the_bar_shows_them(capsys):
    def objective(module, batch):
        return {**squared_error(module, batch), "ridge": module.weights[0].square().sum()}

    batches = regression_rows().shuffled(32, make_generator(0))
    history = train(
        network(3, 1), objective, batches, steps=60, device=CPU, settings=Settings(verbose=True)
    )
    assert [record["step"] for record in history] == [25, 50, 60]
    for record in history:
        assert record["loss"] == pytest.approx(record["error"] + record["ridge"])
    printed = capsys.readouterr().err
    assert "60/60" in printed
    assert "ridge=" in printed


def test_early_stopping_keeps_the_best_weights():
    fitted, held_out = regression_rows(60, 30).split(0.5, make_generator(0))
    module = network(30, 32, 1)
    history = train(
        module,
        squared_error,
        repeat(fitted.whole()),
        steps=2000,
        device=CPU,
        settings=Settings(early_stopping=True, n_iter_no_change=3),
        validation=held_out.chunks,
    )
    assert history[-1]["step"] < 2000
    best = min(record["validation_loss"] for record in history)
    assert best < history[-1]["validation_loss"]
    assert squared_error(module, held_out.whole())["error"].item() == pytest.approx(best)


def test_a_loss_that_is_not_finite_is_an_error_that_names_the_term():
    def objective(module, batch):
        return {"logarithm": (-squared_error(module, batch)["error"]).log()}

    with pytest.raises(TrainingDivergedError, match=r"logarithm.*learning_rate_init"):
        train(network(3, 1), objective, repeat(regression_rows().whole()), steps=5, device=CPU)


def test_ctrl_c_propagates():
    def interrupted(module, batch):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(network(3, 1), interrupted, repeat({}), steps=5, device=CPU)


def test_nothing_is_read_from_the_device_within_a_round():
    """The meta device holds no numbers, so it fails at the first read or stray CPU tensor."""
    meta, steps = torch.device("meta"), []

    def objective(module, batch):
        steps.append(batch["x"].device)
        return squared_error(module, batch)

    batches = regression_rows(device=meta).shuffled(32, make_generator(0))
    with pytest.raises(NotImplementedError, match="meta"):
        train(network(3, 4, 1), objective, batches, steps=100, device=meta)
    assert steps == [meta] * 25


def test_an_absent_gpu_is_an_error_with_the_remedy():
    with pytest.raises(ValueError, match="device='auto'"):
        training_device("cuda:99")
