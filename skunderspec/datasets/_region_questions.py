"""Questions about scenes made of regions, after the set-up of visual question answering."""

import numpy as np
from scipy.stats import ortho_group
from sklearn.utils import Bunch, check_random_state

from skunderspec._parameters import RANDOM_STATE, check_parameter, integer
from skunderspec.datasets._cues import Pool, SplitSizes, draw_splits

_ATTRIBUTE_NOISE = 0.35
_FEATURE_NOISE = 0.1


def make_region_questions(
    n_samples: int = 10_000,
    *,
    n_regions: int = 8,
    n_relevant: int = 3,
    region_size: int = 6,
    n_questions: int = 2,
    n_val: int = 1_000,
    n_unlabeled: int = 5_000,
    n_target: int = 200,
    n_test: int = 2_000,
    random_state: int | np.random.RandomState | None = None,
) -> Bunch:
    """Make yes-or-no questions that any of several regions of a scene can answer.

    Every region has ``n_questions`` attributes, each present or absent, and a question asks about
    one of them. In training, that attribute equals the answer in each relevant region. All other
    attributes, and all other regions, are random. A region's features mix its attributes with
    one nuisance factor, so a model must combine a region with the question.

    Parameters
    ----------
    n_samples : int, default=10_000
        Training rows.
    n_regions : int, default=8
        Regions in a scene.
    n_relevant : int, default=3
        How many of them give the answer. They are the same regions in every row.
    region_size : int, default=6
        Features per region; more than ``n_questions``.
    n_questions : int, default=2
        The length of the one-hot question vector.
    n_val, n_unlabeled, n_target, n_test : int
        The sizes of the other splits, as in :func:`make_collages`.
    random_state : int or RandomState, default=None
        Seeds every draw.

    Returns
    -------
    data : Bunch
        The splits of :func:`make_collages`, with a relevant region in the place of a tile. A row
        holds the regions one after another, then the question. Also

        ``relevant_regions``
            Shape (n_relevant,). Test set ``k`` is answered by ``relevant_regions[k]`` alone.
        ``cue_names``
            Those regions' names.
        ``feature_names``
            Such as "region2_0" and "question_1".
        ``feature_groups``
            Each feature's region, or -1 for the question, of shape (n_features,).

    Examples
    --------
    >>> from skunderspec.datasets import make_region_questions
    >>> data = make_region_questions(100, n_regions=3, n_relevant=2, region_size=3, random_state=0)
    >>> data.feature_groups
    array([ 0,  0,  0,  1,  1,  1,  2,  2,  2, -1, -1])
    """
    sizes = SplitSizes(n_samples, n_val, n_unlabeled, n_target, n_test)
    check_parameter("n_regions", n_regions, integer(1))
    check_parameter("n_relevant", n_relevant, integer(1, n_regions))
    check_parameter("n_questions", n_questions, integer(1))
    check_parameter("region_size", region_size, integer(n_questions + 1))
    check_parameter("random_state", random_state, RANDOM_STATE)
    rng = check_random_state(random_state)

    relevant = np.sort(rng.choice(n_regions, n_relevant, replace=False))
    mixing = ortho_group.rvs(region_size, random_state=rng)[: n_questions + 1]

    def make_rows(shown: np.ndarray, pool: Pool) -> np.ndarray:
        n_rows = len(shown)
        asked = rng.randint(n_questions, size=n_rows)
        present = rng.randint(2, size=(n_rows, n_regions, n_questions))
        present[np.arange(n_rows)[:, None], relevant, asked[:, None]] = shown
        attributes = rng.normal(2 * present - 1, _ATTRIBUTE_NOISE)
        factors = np.dstack([attributes, rng.normal(size=(n_rows, n_regions))])
        regions = rng.normal(factors @ mixing, _FEATURE_NOISE)
        return np.hstack(
            [regions.reshape(n_rows, n_regions * region_size), np.eye(n_questions)[asked]]
        )

    names = [f"region{r}_{j}" for r in range(n_regions) for j in range(region_size)]
    groups = np.repeat(np.arange(n_regions), region_size)
    return Bunch(
        **draw_splits(make_rows, n_relevant, 2, sizes, rng),
        relevant_regions=relevant,
        cue_names=[f"region{r}" for r in relevant],
        feature_names=names + [f"question_{q}" for q in range(n_questions)],
        feature_groups=np.pad(groups, (0, n_questions), constant_values=-1),
    )
