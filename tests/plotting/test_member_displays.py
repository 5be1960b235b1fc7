import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from torch import nn

from skunderspec import DiverseEnsembleClassifier
from skunderspec.metrics import disagreement
from skunderspec.plotting import (
    DisagreementDisplay,
    MemberExampleDisplay,
    MemberGradientDisplay,
    MemberScoreDisplay,
    _gradients,
)

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 60))
Y = np.where(X[:, 0] + X[:, 7] > 0, "yes", "no")


def fit(X, **options):
    return DiverseEnsembleClassifier(2, max_iter=10, random_state=0, **options).fit(X, Y)


@pytest.fixture(scope="module")
def ensemble():
    return fit(X)


def images_of(display):
    return np.array([ax.images[0].get_array() for ax in display.ax_])


@pytest.mark.parametrize(("shape", "channels"), [((6, 10), ()), ((3, 5, 4), 1), ((5, 4, 3), 3)])
def test_maps_are_mean_absolute_gradients(ensemble, shape, channels, monkeypatch):
    monkeypatch.setattr(_gradients, "_CELLS_PER_CHUNK", 10_000)
    sizes = np.abs(ensemble.input_gradients(X)).mean(axis=1)
    expected = np.vstack([X[0], sizes]).reshape(3, *shape).sum(axis=channels)
    for rows in (X, sparse.coo_array(X)):
        display = MemberGradientDisplay.from_estimator(ensemble, rows, image_shape=shape)
        picture, *maps = (ax.images[0].get_array() for ax in display.ax_)
        np.testing.assert_allclose(maps, expected[1:], rtol=1e-4)
        if channels:  # three of them, which are drawn in colour
            pixels = np.moveaxis(X[0].reshape(shape), channels - 1, -1)
            np.testing.assert_allclose(picture, (pixels - pixels.min()) / np.ptp(pixels))
        else:
            np.testing.assert_allclose(picture, expected[0])


def test_image_shaped_input_needs_no_shape():
    images = X.reshape(-1, 1, 6, 10)
    module = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(64, 2))
    display = MemberGradientDisplay.from_estimator(fit(images, module=module), images[:1])
    assert images_of(display).shape == (3, 6, 10)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_bars_are_the_diagnosis_by_name(frame, drawn_text, odd_names):
    table = frame(dict(zip(odd_names, X.T * 1000.0 ** (np.arange(60) == 1)[:, None], strict=False)))
    ensemble = fit(table, fine_tune=False)
    display = MemberGradientDisplay.from_estimator(ensemble, table)
    shares = ensemble.diagnose(table, Y, X_unlabeled=table).importances[0]
    labels = [label.get_text() for label in display.ax_[0].get_yticklabels()]
    widths = [bar.get_width() for bar in display.ax_[0].patches]
    assert dict(zip(labels, widths, strict=True)) == pytest.approx(
        dict(zip(odd_names, shares, strict=True)), abs=1e-5
    )
    assert widths == sorted(widths, reverse=True)
    assert set(odd_names) <= drawn_text(display)


def test_groups_of_features_get_one_bar_each():
    ensemble = fit(X, fine_tune=False, feature_groups=np.repeat([-1, 3, 5], 20))
    display = MemberGradientDisplay.from_estimator(ensemble, X)
    assert {label.get_text() for label in display.ax_[0].get_yticklabels()} == {
        "group 3",
        "group 5",
    }


def test_scores_of_members_and_baseline(ensemble, drawn_text, odd_names):
    datasets = {name: (X[start::3], Y[start::3]) for start, name in enumerate(odd_names)}
    display = MemberScoreDisplay.from_estimator(ensemble, datasets)
    for place, (rows, y) in enumerate(datasets.values()):
        drawn = [line.get_ydata()[place] for line in display.ax_.lines]
        np.testing.assert_allclose(drawn, (ensemble.predict_members(rows) == y).mean(axis=1))
        baseline = display.ax_.collections[0].get_segments()[place][0, 1]
        assert baseline == ensemble.baseline_.score(rows, y)
    assert {*odd_names, "baseline", "Accuracy"} <= drawn_text(display)


def test_scores_can_be_of_probabilities(ensemble):
    display = MemberScoreDisplay.from_estimator(ensemble, {"all": (X, Y)}, metric="log_loss")
    expected = [log_loss(Y, member) for member in ensemble.predict_proba_members(X)]
    np.testing.assert_allclose(display.scores["all"], expected, rtol=1e-5)


def test_the_disagreement_matrix(ensemble, drawn_text, odd_names):
    display = DisagreementDisplay.from_estimator(ensemble, X, names=odd_names[1:])
    expected = disagreement(ensemble.predict_members(X))
    np.testing.assert_array_equal(display.ax_.images[0].get_array(), expected)
    assert {*odd_names[1:], f"{expected[0, 1]:.0%}"} <= drawn_text(display)


def test_mistakes_are_named(ensemble):
    with pytest.raises(ValueError, match=r"image_shape=\(8, 8\) does not fit"):
        MemberGradientDisplay.from_estimator(ensemble, X, image_shape=(8, 8))
    with pytest.raises(ValueError, match="feature_names must hold 60 names; got 1"):
        MemberGradientDisplay.from_estimator(ensemble, X, feature_names=["age"])
    with pytest.raises(ValueError, match="datasets must be a dict"):
        MemberScoreDisplay.from_estimator(ensemble, X)
    with pytest.raises(TypeError, match=r"pipeline\[-1\]"):
        DisagreementDisplay.from_estimator(make_pipeline(ensemble), X)


def test_accuracy_is_drawn_beside_the_majority_rate(ensemble):
    rows = np.r_[np.flatnonzero(Y == "yes")[:30], np.flatnonzero(Y == "no")[:10]]
    datasets = {"site": (X[rows], Y[rows])}
    display = MemberScoreDisplay.from_estimator(ensemble, datasets)
    assert display.ax_.collections[-1].get_segments()[0][:, 1].tolist() == [0.75, 0.75]
    assert MemberScoreDisplay.from_estimator(ensemble, datasets, metric="auc").majority_rate is None


def test_examples_are_the_reports_rows_as_text_or_in_colour(ensemble):
    report = ensemble.diagnose(X, Y, X_unlabeled=X)
    rows = report.top_rows(2)[1]
    texts = pd.Series([f"${row}^{{$" for row in range(len(X))], index=range(len(X))[::-1])
    display = MemberExampleDisplay.from_diagnosis(report, texts, members=[1], n_rows=2)
    display.figure_.canvas.draw()
    assert [ax.texts[0].get_text() for ax in display.ax_.flat] == texts.iloc[rows.ravel()].tolist()
    assert [ax.get_ylabel() for ax in display.ax_[:, 0]] == [
        "member 1\nsays no",
        "member 1\nsays yes",
    ]

    images = RNG.integers(256, size=(len(X), 3, 5, 4), dtype=np.uint8)
    display = MemberExampleDisplay.from_diagnosis(report, images, members=[1], n_rows=2)
    drawn = display.ax_[1, 0].images[0].get_array()
    np.testing.assert_allclose(drawn, images[rows[1, 0]].transpose(1, 2, 0) / 255)
    with pytest.raises(ValueError, match="X_unlabeled had 200"):
        MemberExampleDisplay.from_diagnosis(report, images[:5])
