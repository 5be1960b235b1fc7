"""The scale on which thresholds are compared and shifted, and the way back to the scores."""

import numpy as np
from scipy.special import expit, logit

_ROUNDING = 1e-14


class Scale:
    """Log odds for probabilities, other scores as they are; both negated if ``mirrored``."""

    def __init__(self, scores: np.ndarray, are_probabilities: bool, mirrored: bool) -> None:
        self.are_probabilities, self.mirrored = are_probabilities, mirrored
        self.seen = np.unique(scores)
        # A forest's 0 and 1 stand one step beyond its other values, and not at infinity.
        inner = logit(self.seen[(self.seen > 0) & (self.seen < 1)])
        self.ends = inner.min(initial=0) - 1, inner.max(initial=0) + 1
        self.places = self._place(self.seen)

    def forward(self, scores: np.ndarray) -> np.ndarray:
        return -self._place(scores) if self.mirrored else self._place(scores)

    def back(self, value: float) -> float:
        """The threshold t for which ``scores >= t`` parts the rows where ``value`` does."""
        place = -value if self.mirrored else value
        if not np.isfinite(place):
            return place
        # Rounding must not move a threshold past the rows that are tied at it.
        slack = _ROUNDING * (abs(place) + np.abs(self.places[len(self.places) // 2]))
        first, end = np.searchsorted(
            self.places, [place - slack, np.nextafter(place + slack, np.inf)]
        )
        if first < end:
            return self._above(end - 1) if self.mirrored else self.seen[first]
        if not self.are_probabilities:
            return place
        if place < self.places[0] and self.seen[0] == 0:
            return 0.0
        if place > self.places[-1] and self.seen[-1] == 1:
            return np.inf
        return expit(place)

    def _place(self, scores: np.ndarray) -> np.ndarray:
        return logit(scores).clip(*self.ends) if self.are_probabilities else scores

    def _above(self, position: int) -> float:
        """Halfway to the next score, so that rounding the threshold does not flag this one."""
        score, following = self.seen[[position, min(position + 1, len(self.seen) - 1)]]
        return max(score / 2 + following / 2, np.nextafter(score, np.inf))
