"""Timing and printing that the benchmarks share."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

OUTPUT = Path(__file__).parent / "output"

Clock = Callable[[], float]


def seconds(job: Callable[[], object], clock: Clock = time.process_time) -> float:
    """Processor time by default, which other programs on the machine hardly change."""
    start = clock()
    job()
    return clock() - start


def best_times(
    *jobs: Callable[[], object], repeats: int = 3, clock: Clock = time.process_time
) -> list[float]:
    """Each job's shortest time in seconds, after a warm-up. Jobs take turns, to share the noise."""
    times = [[seconds(job, clock) for job in jobs] for _ in range(repeats + 1)]
    return np.min(times[1:], axis=0).tolist()


def mean_and_error(values: ArrayLike, digits: int = 1) -> str:
    """The mean and its standard error."""
    series = pd.Series(values, dtype=float)
    return f"{series.mean():.{digits}f} ± {series.sem():.{digits}f}"


def show(title: str, table: pd.DataFrame) -> None:
    print(f"\n{title}\n{table.to_string(float_format='{:.4g}'.format)}", flush=True)
