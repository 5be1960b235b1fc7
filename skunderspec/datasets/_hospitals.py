"""A raw table of patients, with a shortcut and two faults of the kind that hospitals have."""

import numpy as np
import pandas as pd
from sklearn.utils import Bunch, check_random_state

from skunderspec._parameters import RANDOM_STATE, check_parameter, integer

_TRAINING_HABITS = {"North": 0.98, "East": 0.95, "South": 0.9, "West": 0.8}
_N_OTHER_HOSPITALS = 10


def make_hospitals(
    n_per_hospital: int = 1000, *, random_state: int | np.random.RandomState | None = None
) -> Bunch:
    """Generate patients with and without sepsis, in a data frame with text and gaps.

    Pulse, temperature and age predict sepsis in the same way everywhere. A lactate test is ordered
    mostly for those who have it, more strictly at some hospitals than at others, so the presence of
    that value is a shortcut. The numbers are invented, and say nothing about medicine.

    Parameters
    ----------
    n_per_hospital : int, default=1000
        The patients of each hospital.
    random_state : int, RandomState or None, default=None
        Seed of the draws.

    Returns
    -------
    data : :class:`~sklearn.utils.Bunch`
        X, y, groups : DataFrame, ndarray, ndarray
            Four hospitals to train on. Whether lactate was measured agrees with the label for 98,
            95, 90 and 80% of their patients.
        X_val, y_val, groups_val : DataFrame, ndarray, ndarray
            Ten more, "A" to "J", to audit a model on. It agrees for 85 to 95% there. "C" records
            temperatures in Fahrenheit, and "H" never records lactate.
        X_test, y_test : DataFrame, ndarray
            A new hospital, which orders the test at random.

    Examples
    --------
    >>> from skunderspec.datasets import make_hospitals
    >>> make_hospitals(random_state=0).X.columns.tolist()
    ['pulse', 'temperature', 'age', 'ward', 'lactate']
    """
    check_parameter("n_per_hospital", n_per_hospital, integer(1))
    check_parameter("random_state", random_state, RANDOM_STATE)
    rng = check_random_state(random_state)

    X, y = _patients(np.repeat(list(_TRAINING_HABITS.values()), n_per_hospital), rng)
    habits = rng.uniform(0.85, 0.95, _N_OTHER_HOSPITALS)
    X_val, y_val = _patients(np.repeat(habits, n_per_hospital), rng)
    groups_val = np.repeat(list("ABCDEFGHIJ"), n_per_hospital)
    X_val.loc[groups_val == "C", "temperature"] = (1.8 * X_val["temperature"] + 32).round(1)
    X_val.loc[groups_val == "H", "lactate"] = np.nan
    X_test, y_test = _patients(np.full(n_per_hospital, 0.5), rng)
    return Bunch(
        X=X,
        y=y,
        groups=np.repeat(list(_TRAINING_HABITS), n_per_hospital),
        X_val=X_val,
        y_val=y_val,
        groups_val=groups_val,
        X_test=X_test,
        y_test=y_test,
    )


def _patients(habits: np.ndarray, rng: np.random.RandomState) -> tuple[pd.DataFrame, np.ndarray]:
    """``habits`` is each patient's chance that having the test agrees with being ill."""
    n = len(habits)
    is_ill = rng.uniform(size=n) < 0.4
    is_tested = is_ill == (rng.uniform(size=n) < habits)
    columns = {
        "pulse": rng.normal(80 + 14 * is_ill, 12).round(),
        "temperature": rng.normal(37.2 + 0.7 * is_ill, 0.8).round(1),
        "age": rng.normal(60 + 4 * is_ill, 15).clip(18, 100).round(),
        "ward": pd.Categorical.from_codes(rng.randint(3, size=n), ["ICU", "medicine", "surgery"]),
        "lactate": np.where(is_tested, rng.lognormal(0.4 + 0.1 * is_ill, 0.5).round(1), np.nan),
    }
    return pd.DataFrame(columns), is_ill.astype(int)
