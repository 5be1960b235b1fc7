"""Where a network runs, and where its randomness comes from."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import wraps
from inspect import isfunction
from typing import Any

import torch
from sklearn.utils import check_random_state
from torch import Tensor

from skunderspec._parameters import Rule

DEVICE = Rule(
    "'cpu', 'cuda', 'cuda:<index>', 'auto' or a torch.device",
    lambda value: (
        isinstance(value, torch.device)
        or (isinstance(value, str) and bool(re.fullmatch(r"cpu|auto|cuda(:\d+)?", value)))
    ),
)
CPU = torch.device("cpu")
_GLOBAL_GENERATOR_LOCK = threading.RLock()
_hides_users_default = ContextVar("hides_users_default", default=False)


def training_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if obstacle := _obstacle(torch.device(device)):
        raise ValueError(
            f"device={device!r}, but {obstacle}. Use device='cpu', or device='auto' to take a CUDA "
            "GPU only where there is one."
        )
    return torch.device(device)


def prediction_device(device: str | torch.device) -> torch.device:
    """Like `training_device`, but a model trained on a GPU still predicts without one."""
    return CPU if device != "auto" and _obstacle(torch.device(device)) else training_device(device)


def _obstacle(device: torch.device) -> str | None:
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        return f"torch finds {torch.cuda.device_count()} CUDA devices here"
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError, AssertionError, ImportError):
        if device.type == "cuda":
            raise
        return "it is absent or, like MPS, has no double precision"
    return None


def move(values: Tensor, device: torch.device) -> Tensor:
    """Only a copy to the host waits, or it could be read while the device still writes it."""
    return values.to(device, non_blocking=device.type != "cpu")


class OwnDefaultDevice:
    """A base whose public methods work under torch's default device and its inference mode."""

    def __init_subclass__(cls, **options: Any) -> None:
        for name, method in list(vars(cls).items()):
            if isfunction(method) and not name.startswith("_"):
                setattr(cls, name, _with_cpu_as_default(_outside_inference_mode(method)))
        super().__init_subclass__(**options)


def _outside_inference_mode(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            return method(*args, **kwargs)

    return wrapper


def _with_cpu_as_default(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.get_default_device() == CPU:
            return method(*args, **kwargs)
        token = _hides_users_default.set(True)
        try:
            with CPU:
                return method(*args, **kwargs)
        finally:
            _hides_users_default.reset(token)

    return wrapper


def users_default_device(device: torch.device) -> AbstractContextManager[Any]:
    """For a user's module, which may count on new tensors being made where it runs."""
    return device if _hides_users_default.get() else nullcontext()


def make_generator(random_state: Any) -> torch.Generator:
    """A private CPU generator, which unlike the global one is reproducible across threads."""
    return torch.Generator().manual_seed(int(check_random_state(random_state).randint(2**31 - 1)))


def draw_seed(generator: torch.Generator) -> int:
    return int(torch.randint(2**31 - 1, (), generator=generator))


@contextmanager
def borrowed_global_generator(generator: torch.Generator, device: torch.device) -> Iterator[None]:
    """Seed the global generator for a user's module (dropout, initialisation), then restore it.

    Threads take turns, because they share that generator.
    """
    seed = draw_seed(generator)
    gpus = [device] if device.type == "cuda" else []
    with _GLOBAL_GENERATOR_LOCK, torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield
