import hashlib
import json
from functools import cache
from io import BytesIO
from urllib.parse import urlparse
from urllib.response import addinfourl

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skunderspec.datasets import fetch_collages
from skunderspec.datasets._sources import load_image_source

DIGITS = np.arange(210) % 10


def grey_images(side):
    """Brighter to the right and for a higher class, so that any mix-up of the axes shows."""
    return DIGITS[:, None, None] * 20 + np.arange(side) + np.full((side, 1), 10)


@cache
def data_set(name):
    """The columns and the ARFF text of a data set, in OpenML's order of pixels and colours."""
    colours = [grey_images(32) + shift for shift in (-5, 0, 5)]
    pixels, labels, kind = {
        "mnist_784": (grey_images(28), DIGITS, "numeric"),
        "fashion-mnist": (grey_images(28), DIGITS, "integer"),
        "cifar_10": (np.stack(colours, axis=1), DIGITS, "numeric"),
        "svhn": (np.stack(colours, axis=3), np.where(DIGITS == 0, 10, DIGITS), "numeric"),
    }[name]
    table = np.column_stack([pixels.reshape(len(labels), -1), labels])
    classes = [str(label) for label in np.unique(labels)]
    columns = [{"name": f"pixel{k}", "data_type": kind} for k in range(table.shape[1] - 1)]
    lines = ["@relation images", *(f"@attribute {column['name']} {kind}" for column in columns)]
    lines += [f"@attribute class {{{','.join(classes)}}}", "@data"]
    mark = "'" if name == "cifar_10" else ""
    lines += [f"{','.join(map(str, row))},{mark}{label}{mark}" for *row, label in table.tolist()]
    target = {
        "name": "class",
        "data_type": "nominal",
        "nominal_value": classes,
        "is_target": "true",
    }
    usual = dict.fromkeys(["is_target", "is_ignore", "is_row_identifier"], "false")
    return [
        usual | {"index": str(k), "number_of_missing_values": "0"} | column
        for k, column in enumerate([*columns, target])
    ], "\n".join(lines).encode()


def answer(path):
    """What OpenML's API sends for a path. A data set's name stands in for its id."""
    match path.removeprefix("/api/v1/json/data/").strip("/").split("/"):
        case ["list", "data_name", name, *_]:
            return {"data": {"dataset": [{"did": name, "name": name, "version": 1}]}}
        case ["features", name]:
            return {"data_features": {"feature": data_set(name)[0]}}
        case ["qualities", _]:
            quality = {"name": "NumberOfInstances", "value": str(len(DIGITS))}
            return {"data_qualities": {"quality": [quality]}}
        case [name]:
            return {
                "data_set_description": {
                    "id": name,
                    "status": "active",
                    "format": "ARFF",
                    "description": "",
                    "url": f"https://openml.invalid/data/v1/download/{name}",
                    "md5_checksum": hashlib.md5(data_set(name)[1]).hexdigest(),
                }
            }


@pytest.fixture
def openml(monkeypatch):
    """Replaces ``urlopen`` alone, so scikit-learn parses real ARFF. Lists what was downloaded."""
    asked = []

    def urlopen(request):
        path = urlparse(request.full_url).path
        if "/download/" in path:
            asked.append(path.rpartition("/")[2])
            body = data_set(asked[-1])[1]
        else:
            body = json.dumps(answer(path)).encode()
        return addinfourl(BytesIO(body), {}, request.full_url)

    monkeypatch.setattr("sklearn.datasets._openml.urlopen", urlopen)
    return asked


@pytest.mark.parametrize(
    ("name", "side", "n_train"),
    [("mnist", 28, 180), ("fashion_mnist", 28, 180), ("cifar10", 32, 175), ("svhn", 32, 155)],
)
def test_a_download_is_decoded_and_kept(name, side, n_train, openml, tmp_path):
    load_image_source(name, tmp_path)
    source = load_image_source(name, str(tmp_path))
    assert len(openml) == 1
    assert [path.name for path in tmp_path.iterdir() if path.name != "openml"] == [f"{name}.npz"]
    assert len(source.X_train) == n_train
    assert_array_equal(np.concatenate([source.X_train, source.X_test]), grey_images(side))
    assert_array_equal(np.concatenate([source.y_train, source.y_test]), DIGITS)


def test_collages_hold_the_classes_and_pixels_of_the_paper(openml, tmp_path):
    data = fetch_collages(data_home=tmp_path, n_samples=50, n_unlabeled=0, n_test=5, random_state=0)
    assert data.cue_names == ["mnist", "svhn", "fashion_mnist", "cifar10"]
    for k, (classes, padding) in enumerate([((0, 1), 2), ((0, 1), 0), ((2, 4), 2), ((1, 9), 0)]):
        expected = np.pad(grey_images(32 - 2 * padding), [(0, 0), *2 * [(padding, padding)]])
        expected = expected[np.array(classes)[data.y], ::4, ::4].reshape(50, 64)
        assert_allclose(255 * data.X[:, data.feature_cues == k], expected, atol=1e-4)


def test_sources_and_stride(openml, tmp_path):
    options = {"data_home": tmp_path, "n_samples": 5, "n_unlabeled": 0, "n_test": 5}
    assert fetch_collages(sources=["svhn", "mnist"], stride=2, **options).image_shape == (16, 32)
    assert openml == ["svhn", "mnist_784"]
    with pytest.raises(ValueError, match=r"sources must be .*'cifar10'; got 'mnist'"):
        fetch_collages(sources="mnist", **options)


def test_no_download_unless_allowed(openml, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"mnist\.npz does not exist"):
        fetch_collages(data_home=tmp_path, download_if_missing=False)
    assert not openml


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(b"PK\x03\x04 cut short"),
        lambda path: np.savez(path, X_train=[1]),
        lambda path: np.savez(path, X_train=[[1]], y_train=[1], X_test=[[1]], y_test=[1]),
    ],
    ids=["empty", "truncated", "missing key", "flat images"],
)
def test_a_broken_file_is_named_and_left_alone(write, openml, tmp_path):
    write(path := tmp_path / "mnist.npz")
    before = path.read_bytes()
    with pytest.raises(ValueError, match=r"mnist\.npz .* remove it"):
        load_image_source("mnist", tmp_path)
    assert path.read_bytes() == before
