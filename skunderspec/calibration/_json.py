"""The JSON document that holds a fitted map; doc/json_format.rst describes it."""

import json
from typing import Any, NoReturn, Self

import numpy as np

from skunderspec.calibration._migrations import assumed_share

FORMAT = "skunderspec.calibrator"
VERSION = 1
MAX_LENGTH = 100_000_000
_SHARE = "share_from_0_to_1"
_READERS = {
    "isotonic": "RobustIsotonicCalibrator",
    "sigmoid": "RobustLogisticCalibrator",
    "temperature": "RobustLogisticCalibrator",
    "identity": "IdentityCalibrator",
}


def write(calibrator: Any, map_entries: dict[str, Any], environment_names: bool) -> str:
    names = calibrator.environments_
    units = {_SHARE: calibrator._share_from_0_to_1_} if calibrator.score_type_ == "logit" else {}
    entries = {
        "format": FORMAT,
        "version": VERSION,
        "classes": _plain_labels(calibrator.classes_),
        "score_type": calibrator.score_type_,
        "score_range": calibrator.score_range_.tolist(),
        **units,
        "environments": _plain_labels(names if environment_names else np.arange(len(names))),
        "environment_weights": calibrator.environment_weights_.tolist(),
        **map_entries,
    }
    lines = (f'"{key}": {json.dumps(value, allow_nan=False)}' for key, value in entries.items())
    text = "{\n  " + ",\n  ".join(lines) + "\n}\n"
    _refuse_too_long(text)
    return text


def _plain_labels(labels: np.ndarray) -> list[Any]:
    """Dates, and anything else that JSON has no type for, become text."""
    if labels.dtype.kind in "mM":
        labels = labels.astype(str)
    return [
        label if isinstance(label, bool) or _is_number(label) else str(label)
        for label in labels.tolist()
    ]


def _refuse_too_long(text: str | bytes) -> None:
    if len(text) > MAX_LENGTH:
        raise ValueError(
            f"The calibrator's JSON has {len(text):,} characters, and the limit is {MAX_LENGTH:,}. "
            "Check that this is the right file, or save the calibrator with joblib."
        )


def _broken(problem: str) -> NoReturn:
    raise ValueError(
        f"Cannot load the calibrator: {problem}. Pass the unchanged text that to_json returned; "
        "for a file, Path(name).read_bytes()."
    )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries:
            raise ValueError(f"the key {key!r:.40} appears twice")
        entries[key] = value
    return entries


class Document:
    """A JSON object whose entries are checked as they are read."""

    def __init__(self, entries: Any, path: str = "") -> None:
        if not isinstance(entries, dict):
            _broken(f"{path.rstrip('.') or 'the text'} must be an object; got {entries!r:.60}")
        self._entries, self._path = entries, path

    @classmethod
    def parse(cls, text: str | bytes) -> Self:
        if not isinstance(text, str | bytes):
            raise TypeError(
                f"from_json takes the file's content, not a {type(text).__name__}. For a file, "
                "pass Path(name).read_bytes()."
            )
        _refuse_too_long(text)
        try:
            # json skips a byte order mark in bytes, but refuses one in a string.
            data = text.encode() if isinstance(text, str) else text
            entries = json.loads(data, object_pairs_hook=_without_repeats)
        except (ValueError, RecursionError) as error:
            _broken(f"the text, which starts with {text[:30]!r}, is not valid JSON ({error})")
        document = cls(entries)
        document.choice("format", FORMAT)
        version = document.get("version")
        if type(version) not in (int, float) or not version >= 1 or version % 1:
            document.reject("version", "a positive integer")
        if version > VERSION:
            raise ValueError(
                f"This calibrator has format version {version}, which is newer than version "
                f"{VERSION}, the latest that this release reads. Upgrade skunderspec."
            )
        return document

    @property
    def reader(self) -> str:
        """The name of the class that loads this document."""
        return _READERS[self.choice("method", *_READERS)]

    def restore(self, calibrator: Any) -> None:
        """Set the attributes that every calibrator has."""
        if self.reader not in (kind.__name__ for kind in type(calibrator).__mro__):
            raise ValueError(
                f"This text holds a map of method {self.get('method')!r}. Load it with "
                f"{self.reader}.from_json, or skunderspec.calibration.calibrator_from_json."
            )
        calibrator.estimator_ = None
        calibrator.classes_ = self.labels("classes")
        if len(set(calibrator.classes_.tolist())) < max(len(calibrator.classes_), 2):
            self.reject("classes", "two or more distinct labels")
        calibrator.score_type_ = self.choice("score_type", "probability", "logit")
        calibrator.score_range_ = self.numbers("score_range", 2)
        calibrator._share_from_0_to_1_ = (
            self.number(_SHARE, 0)
            if _SHARE in self._entries
            else assumed_share(calibrator.score_range_)
        )
        calibrator.environments_ = self.labels("environments")
        n_environments = len(calibrator.environments_)
        calibrator.environment_weights_ = self.numbers("environment_weights", n_environments)

    def maps(self) -> list["Document"]:
        n_classes, maps = len(self.get("classes")), self.get("maps")
        n_maps = 1 if n_classes == 2 else n_classes
        if not isinstance(maps, list) or len(maps) != n_maps:
            self.reject("maps", f"a list of length {n_maps}, for {n_classes} classes")
        return [Document(entries, f"maps[{index}].") for index, entries in enumerate(maps)]

    def choice(self, key: str, *options: str) -> str:
        if self.get(key) not in options:
            self.reject(key, " or ".join(map(repr, options)))
        return self.get(key)

    def number(self, key: str, low: float = -np.inf) -> float:
        value = self.get(key)
        if not (_is_number(value) and value >= low):
            self.reject(key, "a finite number" + (f" of at least {low}" if low > -np.inf else ""))
        return float(value)

    def numbers(self, key: str, length: int | None = None) -> np.ndarray:
        values = self.get(key)
        if not (isinstance(values, list) and values and all(map(_is_number, values))):
            self.reject(key, "a list of finite numbers")
        if length not in (None, len(values)):
            self.reject(key, f"a list of length {length}, not {len(values)}")
        return np.array(values, dtype=np.float64)

    def labels(self, key: str) -> np.ndarray:
        values = self.get(key)
        kinds = set(map(type, values)) if isinstance(values, list) else set()
        if not kinds or not kinds <= {str, int, float, bool}:
            self.reject(key, "a list of strings, numbers or booleans")
        if not all(_is_number(value) for value in values if type(value) in (int, float)):
            self.reject(key, "free of NaN and infinity")
        return np.array(values, dtype=object if str in kinds else None)

    def get(self, key: str) -> Any:
        if key not in self._entries:
            _broken(f"the key '{self._path}{key}' is missing")
        return self._entries[key]

    def reject(self, key: str, expected: str) -> NoReturn:
        _broken(f"'{self._path}{key}' must be {expected}; got {self._entries[key]!r:.60}")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= float(np.finfo(float).max)
