"""The real image collections, read from a local folder or downloaded from OpenML."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
import sklearn.datasets

from skunderspec._parameters import BOOLEAN, check_parameter, one_of


class ImageSource(NamedTuple):
    """Grey uint8 images, (n_images, height, width), with their original class ids."""

    X_train: np.ndarray
    y_train: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray


class _OpenMLLayout(NamedTuple):
    name: str
    shape: tuple[int, int, int]  # of one row
    colour_axis: int
    train_share: float  # the original training set comes first


_OPENML = {
    "mnist": _OpenMLLayout("mnist_784", (1, 28, 28), 0, 60_000 / 70_000),
    "fashion_mnist": _OpenMLLayout("Fashion-MNIST", (1, 28, 28), 0, 60_000 / 70_000),
    "cifar10": _OpenMLLayout("CIFAR_10", (3, 32, 32), 0, 50_000 / 60_000),
    "svhn": _OpenMLLayout("SVHN", (32, 32, 3), 2, 73_257 / 99_289),
}


def load_image_source(
    name: str, data_home: str | os.PathLike | None = None, download_if_missing: bool = True
) -> ImageSource:
    """Read ``<data_home>/<name>.npz``, first making it from OpenML if it is not there."""
    check_parameter("The name of an image source", name, one_of(*_OPENML))
    check_parameter("download_if_missing", download_if_missing, BOOLEAN)
    path = Path(sklearn.datasets.get_data_home(data_home)) / f"{name}.npz"
    if not path.exists():
        if not download_if_missing:
            raise FileNotFoundError(
                f"{path} does not exist. Set data_home to the folder that holds {path.name}, "
                "or pass download_if_missing=True."
            )
        _save(_download(_OPENML[name], path.parent), path)
    return _read(path)


def _download(layout: _OpenMLLayout, folder: Path) -> ImageSource:
    # With no dtypes, the labels are not read as categories. scikit-learn takes those for text and
    # fails where pandas 3 makes them numbers.
    rows = sklearn.datasets.fetch_openml(
        layout.name, version=1, as_frame=False, data_home=folder, read_csv_kwargs={"dtype": None}
    )
    pixels = rows.data.reshape(-1, *layout.shape)
    images = pixels.mean(axis=1 + layout.colour_axis).round().astype(np.uint8)
    labels = np.strings.strip(rows.target.astype(str), "'").astype(np.int64)  # ARFF may quote them
    labels %= 10  # SVHN calls the digit 0 class 10
    n_train = round(layout.train_share * len(images))
    return ImageSource(images[:n_train], labels[:n_train], images[n_train:], labels[n_train:])


def _save(source: ImageSource, path: Path) -> None:
    # Renamed into place, so that an interrupted download leaves no broken file.
    with TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        np.savez_compressed(draft, **source._asdict())
        draft.replace(path)


def _read(path: Path) -> ImageSource:
    remedy = (
        "It should hold X_train and X_test, grey uint8 images of shape (n_images, height, width), "
        "and their labels y_train and y_test. Mend it, or remove it to download the images."
    )
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            source = ImageSource(*(arrays[key] for key in ImageSource._fields))
    except (BadZipFile, EOFError, KeyError, ValueError) as error:
        raise ValueError(f"{path} cannot be read ({error}). {remedy}") from error
    for images, labels in (source[:2], source[2:]):
        if images.ndim != 3 or images.dtype != np.uint8 or labels.shape != images.shape[:1]:
            raise ValueError(
                f"{path} holds {images.dtype} images of shape {images.shape}, with labels of "
                f"shape {labels.shape}. {remedy}"
            )
    return source
