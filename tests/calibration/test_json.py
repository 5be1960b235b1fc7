import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError

from skunderspec.calibration import (
    IdentityCalibrator,
    RobustIsotonicCalibrator,
    RobustLogisticCalibrator,
    _json,
    calibrator_from_json,
)

# The format's first version, which every later release must read the same way.
VERSION_1 = {
    "format": "skunderspec.calibrator",
    "version": 1,
    "classes": ["no", "yes"],
    "score_type": "probability",
    "score_range": [0.2, 0.6],
    "environments": ["a", "b"],
    "environment_weights": [0.25, 0.75],
    "method": "isotonic",
    "objective": "brier",
    "maps": [{"knots": [0.2, 0.6], "values": [0.1, 0.9]}],
}


@pytest.mark.parametrize("score_type", ["probability", "logit"])
def test_round_trip_and_the_documented_function(
    make_calibrator, data, score_type, documented_apply
):
    scores = data.scores if score_type == "probability" else 3 * np.log(data.scores)
    calibrator = make_calibrator("precomputed", objective="regret")
    text = calibrator.fit(scores, data.y, groups=data.sites).to_json()
    loaded = calibrator_from_json(text)
    assert type(loaded) is type(calibrator)
    fresh = np.vstack(
        [scores, 3 * scores - 1, scores**9, scores[::-1], 50 * scores - 25, np.eye(scores.shape[1])]
    )
    expected = calibrator.predict_proba(fresh)

    assert_array_equal(loaded.predict_proba(fresh), expected)
    assert loaded.get_params() == calibrator.get_params()
    assert loaded.to_json() == text
    assert_allclose(documented_apply(json.loads(text), fresh), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("preserve_ranking", [False, True])
def test_numpy_interp_is_all_that_two_classes_need(binary, preserve_ranking):
    calibrator = RobustIsotonicCalibrator(preserve_ranking=preserve_ranking)
    (entry,) = json.loads(calibrator.fit(binary.X, binary.y, groups=binary.sites).to_json())["maps"]
    X = np.vstack([binary.X, 10 * binary.X])
    by_hand = np.interp(
        calibrator.estimator_.predict_proba(X)[:, 1], entry["knots"], entry["values"]
    )
    assert_allclose(by_hand, calibrator.predict_proba(X)[:, 1], rtol=0, atol=1e-12)


def test_tiny_scores_give_probabilities(documented_apply):
    knots = [0, 1e-320, 1e-310, 1]
    document = VERSION_1 | {"maps": [{"knots": knots, "values": [0.1, 0.2, 0.6, 0.9]}]}
    loaded = calibrator_from_json(json.dumps(document))
    for found in (loaded.predict_proba([1e-315]), documented_apply(document, [1e-315])):
        assert_allclose(found, [[0.8, 0.2]])

    y = np.arange(400) % 100 < np.repeat([10, 20, 60, 90], 100)
    fitted = RobustIsotonicCalibrator("precomputed", smoothing=0, objective="pooled")
    fitted.fit(np.repeat(knots, 100), y, groups=np.arange(400) % 2)
    (entry,) = json.loads(fitted.to_json())["maps"]
    assert np.interp(1e-315, entry["knots"], entry["values"]) == pytest.approx(0.3)


def test_identity(data, documented_apply):
    text = IdentityCalibrator("precomputed").fit(data.scores, data.y, groups=data.sites).to_json()
    assert_allclose(IdentityCalibrator.from_json(text).predict_proba(data.scores), data.scores)
    assert_allclose(documented_apply(json.loads(text), data.scores), data.scores)


@pytest.mark.parametrize("labels", [["<é>", '"$'], [5, 7], [False, True], [1.0, 2.0]])
@pytest.mark.filterwarnings("ignore:The scores are read as")
def test_labels_keep_their_type_and_dates_become_text(binary, labels):
    dates = pd.to_datetime(["2020-01-01", "2021-01-01"] * 240)
    y = np.sort(labels)[binary.y]
    calibrator = RobustIsotonicCalibrator("precomputed").fit(binary.scores, y, groups=dates)
    assert json.loads(calibrator.to_json())["environments"] == [0, 1]
    loaded = RobustIsotonicCalibrator.from_json(calibrator.to_json(environment_names=True))
    assert repr(loaded.predict(binary.scores).tolist()) == repr(
        calibrator.predict(binary.scores).tolist()
    )
    assert loaded.environments_[1].startswith("2021-01-01")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_as_editors_save_it(encoding):
    text = json.dumps(VERSION_1 | {"comment": "added"}, indent=2).replace("\n", "\r\n")
    calibrator = RobustIsotonicCalibrator.from_json(text.encode(encoding))
    assert_allclose(calibrator.predict_proba([0, 0.3, 1])[:, 1], [0.1, 0.3, 0.9])
    assert calibrator.predict([1]).tolist() == ["yes"]
    assert calibrator.binding_environments_.tolist() == ["b", "a"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2, which is newer .* Upgrade"),
        ({"version": "1"}, "'version' must be a positive integer"),
        ({"format": "other"}, "'format' must be"),
        ({"method": "spline"}, "'method' must be"),
        ({"method": "sigmoid"}, "RobustLogisticCalibrator.from_json"),
        ({"classes": ["no", "no"]}, "distinct"),
        ({"classes": [["no"], None]}, "'classes' must be a list of strings"),
        ({"classes": [0, float("nan")]}, "'classes' must be free of NaN"),
        ({"environments": ["a", float("inf")]}, "'environments' must be free of NaN"),
        ({"classes": [0, 1, 2]}, "'maps' must be a list of length 3"),
        ({"environment_weights": [1]}, "length 2, not 1"),
        ({"maps": [3]}, r"maps\[0\] must be an object"),
        ({"maps": [{"knots": [0]}]}, r"'maps\[0\].values' is missing"),
        ({"maps": [{"knots": [], "values": []}]}, "finite numbers"),
        ({"maps": [{"knots": ["0"], "values": [0]}]}, "finite numbers"),
        ({"maps": [{"knots": [10**400], "values": [0]}]}, "finite numbers"),
        ({"maps": [{"knots": [0], "values": [float("nan")]}]}, "finite numbers"),
        ({"maps": [{"knots": [1, 0], "values": [0, 1]}]}, "strictly increasing"),
        ({"maps": [{"knots": [0, 1], "values": [1, 0]}]}, "non-decreasing"),
        ({"maps": [{"knots": [0, 1], "values": [0, 2]}]}, "between 0 and 1"),
    ],
)
def test_a_broken_entry_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        RobustIsotonicCalibrator.from_json(json.dumps(VERSION_1 | change))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "sigmoid", "maps": [{"slope": -1, "intercept": 0}]}, "slope' must be"),
        ({"method": "temperature", "temperature": 0}, "'temperature' must be above 0"),
    ],
)
def test_a_broken_logistic_entry_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        RobustLogisticCalibrator.from_json(json.dumps(VERSION_1 | change))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ("calibrator.json", "starts with 'calibrator.json'"),
        (json.dumps(VERSION_1)[:-20], "not valid JSON .*column"),
        (b"\x80\x05pickle", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[1]", "must be an object"),
        ('{"version": 1, "version": 2}', "appears twice"),
    ],
    ids=range(7),
)
def test_text_that_is_no_calibrator(text, message):
    with pytest.raises(ValueError, match=message):
        RobustIsotonicCalibrator.from_json(text)


def test_a_path_an_oversized_text_and_an_unfitted_calibrator(monkeypatch):
    with pytest.raises(TypeError, match="read_bytes"):
        RobustIsotonicCalibrator.from_json(Path("calibrator.json"))
    with pytest.raises(NotFittedError):
        RobustIsotonicCalibrator().to_json()
    monkeypatch.setattr(_json, "MAX_LENGTH", 100)
    with pytest.raises(ValueError, match="the limit is 100"):
        RobustIsotonicCalibrator.from_json(json.dumps(VERSION_1))


def test_text_read_with_its_byte_order_mark():
    calibrator = RobustIsotonicCalibrator.from_json("\ufeff" + json.dumps(VERSION_1))
    assert_allclose(calibrator.predict_proba([0.3])[:, 1], [0.3])
