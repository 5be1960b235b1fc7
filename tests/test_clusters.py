"""Whatever splits rows to decide something takes the patients, as people keep them."""

import inspect

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tests import cases
from tests.cases import each, fitted_output, unstable_data

DECIDING = [*cases.CLASSIFIERS, cases.REGRESSOR, cases.THRESHOLD]
DECIDING.remove(cases.IRM)
pytestmark = [cases.QUIET, each(DECIDING)]
X, Y, SITES = unstable_data(240)
PATIENTS = np.arange(len(Y)) % 120  # each at one site


def make(case):
    return case.make(penalty_weight="auto") if "CLOvE" in case.name else case.make()


def test_any_kind_of_label_gives_the_same_result(case):
    assert inspect.signature(case.make().fit).parameters["clusters"].default is None
    names = pd.Series([f"patient {number:03}" for number in PATIENTS], index=np.arange(240)[::-1])
    expected = fitted_output(make(case), X, Y, SITES, clusters=PATIENTS)
    assert_allclose(fitted_output(make(case), X, Y, SITES, clusters=names), expected)


def test_bad_clusters_are_refused(case):
    with pytest.raises(ValueError, match=r"clusters has shape \(239,\)"):
        fitted_output(make(case), X, Y, SITES, clusters=PATIENTS[1:])
    with pytest.raises(ValueError, match=r"clusters is missing .* in 1 row"):
        fitted_output(make(case), X, Y, SITES, clusters=[None, *PATIENTS[1:]])
