"""The gallery's text encoder, with default settings, against a hand-written torch loop.

The target is to be within 2 points of the loop, in under 4 GB. It needs transformers.
"""

import os
import resource
import runpy
import time
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from benchmarks._data import DATA
from benchmarks._report import show

EXAMPLE = Path(__file__).parents[1] / "doc" / "examples" / "fine_tune_text_encoder.py"
BATCH_SIZE = 32


def by_hand(example: dict[str, Any], n_steps: int) -> float:
    torch.manual_seed(0)
    module, y = example["encoder"]().train(), torch.tensor(example["known"].y.to_numpy())
    optimizer = torch.optim.Adam(module.parameters(), lr=1e-4)

    def logits(X: Any, rows: torch.Tensor) -> torch.Tensor:
        return module(**{name: torch.tensor(ids[rows]) for name, ids in X.items()}).logits

    order = torch.cat([torch.randperm(len(y)) for _ in range(1 + n_steps * BATCH_SIZE // len(y))])
    for rows in order.split(BATCH_SIZE)[:n_steps]:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits(example["X"], rows), y[rows]).backward()
        optimizer.step()
    module.eval()
    with torch.no_grad():
        batches = torch.arange(len(example["new"])).split(BATCH_SIZE)
        predicted = torch.cat([logits(example["X_new"], rows).argmax(dim=1) for rows in batches])
    return float((predicted.numpy() == example["new"].y).mean())


def main() -> None:
    os.environ["SKUNDERSPEC_DATA"] = str(DATA)
    start = time.process_time()
    example = runpy.run_path(str(EXAMPLE))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    middle, n_steps = time.process_time(), example["model"].history_[-1]["step"]
    table = {
        "CLOvEClassifier": [example["accuracy"], middle - start],
        "by hand": [by_hand(example, n_steps), time.process_time() - middle],
    }
    title = f"{n_steps} steps in each final fit. The example's peak memory was {peak:.2f} GB."
    show(title, pd.DataFrame(table, index=["accuracy", "CPU seconds"]).T)


if __name__ == "__main__":
    main()
