import numpy as np
import pytest

from skunderspec.metrics import environment_report
from skunderspec.metrics._implied import implied_measures


@pytest.mark.parametrize("n_classes", [2, 3])
def test_implied_values_are_the_report_of_every_outcome_weighted_by_its_chance(n_classes):
    rng = np.random.default_rng(0)
    p, weights = rng.dirichlet(np.ones(n_classes), 30).repeat(2, axis=0), rng.gamma(2, size=60)
    report = environment_report(
        np.tile(np.arange(n_classes), len(p)),
        p.repeat(n_classes, axis=0),
        groups=np.zeros(p.size),
        sample_weight=(p * weights[:, None]).ravel(),
        threshold=0.55,
        n_resamples=0,
    )
    expected = report.iloc[0, 2:].to_dict()
    assert implied_measures(p, weights, 0.55) == pytest.approx(expected, abs=1e-8)
