"""How many environments CLOvE needs, beside the theorem's k > 2d for d spurious features.

The penalty is always on, with a weight of a tenth of the rows.
Saves ``number_of_environments.png`` in the output folder.
"""

import matplotlib.pyplot as plt
import pandas as pd

from benchmarks._report import OUTPUT, show
from benchmarks.linear_gaussian import measure
from skunderspec import CLOvEClassifier
from skunderspec.datasets import make_linear_gaussian_classification

N_SPURIOUS = 5
COUNTS = (2, 4, 6, 8, 10, 12, 16)
SEEDS = range(100, 105)


def ratios(method: str) -> pd.DataFrame:
    """One row per seed, and one column per number of environments."""
    table = pd.DataFrame(index=SEEDS, columns=COUNTS, dtype=float)
    for seed in SEEDS:
        for count in COUNTS:
            data = make_linear_gaussian_classification(
                n_environments=count, n_spurious=N_SPURIOUS, random_state=seed
            )
            model = CLOvEClassifier(penalty_weight=len(data.y) / 10 if method == "CLOvE" else 0)
            table.loc[seed, count] = measure(model, data, seed)[0]
    return table


def plot(results: dict[str, pd.DataFrame]) -> plt.Figure:
    figure, ax = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    for method, table in results.items():
        ax.plot(COUNTS, table.median(), marker="o", label=method)
        ax.fill_between(COUNTS, table.quantile(0.25), table.quantile(0.75), alpha=0.2)
    ax.axvline(2 * N_SPURIOUS, color="black", linestyle="--", label="theorem: k > 2d")
    ax.set(xlabel="Training environments, k", ylabel="Spurious / invariant weight")
    ax.set(yscale="log", xticks=COUNTS)
    ax.legend(loc="center right")
    return figure


def main() -> None:
    results = {method: ratios(method) for method in ("ERM", "CLOvE")}
    medians = pd.DataFrame({method: table.median() for method, table in results.items()})
    show(f"Median ratio by number of environments, {N_SPURIOUS} spurious features", medians.T)
    OUTPUT.mkdir(exist_ok=True)
    plot(results).savefig(OUTPUT / "number_of_environments.png", dpi=110)


if __name__ == "__main__":
    main()
