import pytest

from skunderspec.datasets import make_hospitals


def test_the_shortcut_and_the_faults_are_as_described():
    data = make_hospitals(4000, random_state=0)
    agreement = (data.X["lactate"].notna() == data.y).groupby(data.groups, sort=False).mean()
    assert agreement.tolist() == pytest.approx([0.98, 0.95, 0.9, 0.8], abs=0.02)
    assert (data.X_test["lactate"].notna() == data.y_test).mean() == pytest.approx(0.5, abs=0.03)
    by_hospital = data.X_val.groupby(data.groups_val)
    assert by_hospital["temperature"].mean().gt(90).loc[lambda s: s].index.tolist() == ["C"]
    assert by_hospital["lactate"].count().eq(0).loc[lambda s: s].index.tolist() == ["H"]
