"""What must hold for any rows, in every calibrator and in AdaptedClassifier."""

import json
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import softmax

from skunderspec.calibration import (
    AdaptedClassifier,
    IdentityCalibrator,
    ModelAdapter,
    RobustIsotonicCalibrator,
    RobustLogisticCalibrator,
    calibrator_from_json,
)

pytestmark = pytest.mark.filterwarnings("ignore")
CALIBRATORS = {
    "isotonic": RobustIsotonicCalibrator,
    "ranking": partial(RobustIsotonicCalibrator, preserve_ranking=True, objective="regret"),
    "sigmoid": RobustLogisticCalibrator,
    "intercept": partial(RobustLogisticCalibrator, method="intercept", objective="regret"),
    "temperature": partial(RobustLogisticCalibrator, method="temperature", objective="brier"),
    "identity": IdentityCalibrator,
}
EVERY = CALIBRATORS | {"adapted": AdaptedClassifier}
EDGES = [0, 5e-324, 1e-320, 1e-315, 1e-310, 1e-17, 0.5, 1 - 1e-16, 1]


def fit(kind, source, X, y, sites):
    groups = {} if kind == "adapted" else {"groups": sites}
    return EVERY[kind](source).fit(X, y, **groups)


@st.composite
def awkward_rows(draw):
    """Few rows with extreme scores, which may lack classes, and more such scores to predict."""
    n_classes, n_rows = draw(st.integers(2, 4)), draw(st.integers(1, 16))
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    shape = (n_rows + 20, n_classes)
    scores = rng.normal(size=shape) * 10.0 ** draw(st.sampled_from([-320, -3, 0, 2, 30]))
    if draw(st.booleans()):
        scores = rng.choice(EDGES, size=shape) / (n_classes - 1)
        scores[:, 0] = (1 - scores[:, 1:].sum(axis=1)).clip(0)
    return scores, rng.integers(n_classes, size=n_rows), rng.integers(3, size=n_rows)


def assert_distributions(probabilities):
    assert ((probabilities >= 0) & (probabilities <= 1)).all()
    assert_allclose(probabilities.sum(axis=1), 1)


@pytest.mark.parametrize("kind", EVERY)
@settings(max_examples=12)
@given(awkward_rows())
def test_any_rows_give_distributions_which_json_repeats(kind, documented_apply, rows):
    scores, y, sites = rows
    fitted = fit(kind, "precomputed", scores[: len(y)], y, sites)
    if fitted.score_type_ == "probability":  # a few logits may happen to lie in [0, 1]
        scores = scores.clip(0, 1)
    probabilities = fitted.predict_proba(scores)
    assert_distributions(probabilities)
    if kind in CALIBRATORS:
        text = fitted.to_json()
        assert_array_equal(calibrator_from_json(text).predict_proba(scores), probabilities)
        assert_allclose(documented_apply(json.loads(text), scores), probabilities, atol=1e-12)


@pytest.mark.parametrize("kind", EVERY)
@settings(max_examples=2)
@given(st.integers(0, 999), st.integers(2, 4), st.integers(30, 90))
def test_order_names_and_containers_change_nothing(kind, seed, n_classes, n_rows):
    rng = np.random.default_rng(seed)
    X, sites = rng.normal(size=(n_rows, 5)).round(3), np.arange(n_rows) % 3
    y = (
        X[:, :n_classes] + X[:, -1:] * range(n_classes) + rng.gumbel(size=(n_rows, n_classes))
    ).argmax(1)

    def model(classes, columns=slice(None)):
        def scores(rows):
            rows = rows.toarray() if sparse.issparse(rows) else np.asarray(rows)
            return softmax(2 * rows[:, :n_classes], axis=1)[:, columns]

        return ModelAdapter(scores, classes=classes)

    expected = fit(kind, model(range(n_classes)), X, y, sites).predict_proba(X)
    order, names = rng.permutation(n_rows), np.array(["z", "m", "<a>", "$"])[:n_classes]
    for container in (pd.DataFrame, pl.DataFrame, sparse.csr_array, np.ndarray.tolist):
        renamed = names[y[order]], np.array(["west", "east", "north"])[sites[order]]
        fitted = fit(kind, model(names), container(X[order]), *renamed)
        assert_allclose(fitted.predict_proba(container(X)), expected, atol=1e-4)
    if kind != "ranking":  # its tilt is the second class's
        backwards = slice(None, None, -1)
        fitted = fit(kind, model(names[backwards], backwards), X, names[y], sites)
        assert_allclose(fitted.predict_proba(X)[:, backwards], expected, atol=1e-3)


def _documents():
    rng = np.random.default_rng(0)
    for n_classes in (2, 3):
        logits, y = rng.normal(size=(30, n_classes)), np.arange(30) % n_classes
        for make in (
            partial(RobustIsotonicCalibrator, smoothing=0),
            *list(CALIBRATORS.values())[2:],
        ):
            scores = logits + np.eye(n_classes)[y]
            scores = softmax(scores, axis=1) if rng.random() < 0.5 else scores
            yield make("precomputed").fit(scores, y, groups=np.arange(30) // 15).to_json()


ODD_VALUES = [
    *(
        None,
        True,
        "",
        "isotonic",
        "sigmoid",
        "temperature",
        "logit",
        [],
        {},
        [[]],
        [0, 0],
        [1, "1"],
    ),
    *(0, -1, 2, 0.5, 5e-324, -1.7e308, 1.7e308, 2**63, 10**400, np.nan, np.inf, "\ud800"),
]


def _mutate_entry(document, rng):
    """Replace, remove or repeat one value at any depth."""
    parent = document
    while True:
        key = list(parent if isinstance(parent, dict) else range(len(parent)))[
            rng.integers(len(parent))
        ]
        if not (isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.8):
            break
        parent = parent[key]
    if (chance := rng.random()) < 0.1:
        del parent[key]
    elif chance < 0.2 and isinstance(parent, list):
        parent.append(parent[key])
    else:
        parent[key] = ODD_VALUES[rng.integers(len(ODD_VALUES))]
    return json.dumps(document)


def _mutate_bytes(text, rng):
    start = rng.integers(len(text))
    inserted = rng.choice(list(b'0-9e.,"[]{}:\x00\xff\\'), rng.integers(3)).tolist()
    return text[:start] + bytes(inserted) + text[start + rng.integers(4) :]


def test_a_mutated_file_is_a_valid_map_or_a_value_error():
    rng, outcomes = np.random.default_rng(0), []
    for text in _documents():
        mutants = [_mutate_entry(json.loads(text), rng) for _ in range(200)]
        for mutant in mutants + [_mutate_bytes(text.encode(), rng) for _ in range(100)]:
            try:
                calibrator = calibrator_from_json(mutant)
            except ValueError as error:
                outcomes.append(str(error))
                continue
            outcomes.append("loaded")
            classes = calibrator.classes_
            assert len(set(classes.tolist())) == len(classes)
            assert not pd.isna(classes).any()
            scores = rng.choice([*EDGES, -1e300, 1e300, -3, 3], size=(20, len(classes)))
            scores = scores.clip(0, 1) if calibrator.score_type_ == "probability" else scores
            assert_distributions(calibrator.predict_proba(scores))
            reloaded = calibrator_from_json(calibrator.to_json())
            assert_array_equal(reloaded.predict_proba(scores), calibrator.predict_proba(scores))
    assert all(outcome.startswith(("loaded", "Cannot load", "This cal")) for outcome in outcomes)
    assert 0.1 < outcomes.count("loaded") / len(outcomes) < 0.5
