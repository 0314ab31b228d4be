"""Notices when an output has fallen into a loop."""

import numpy as np

from tokenmill.core.sampling_params import RepetitionDetectionParams


class RepetitionDetector:
    """Its arrays are replaced and never changed, so a shallow copy can go on apart from it."""

    def __init__(self, params: RepetitionDetectionParams) -> None:
        self._params = params
        self._recent = np.zeros(0, np.int64)  # the newest token first
        # For each pattern size from 1 on: how many tokens in a row have equalled the one that far back.
        self._streaks = np.zeros(0, np.int64)

    def add(self, token_id: int) -> bool:
        """Return whether the output now ends in a pattern that is repeated often enough."""
        params = self._params
        streaks = np.where(self._recent == token_id, self._streaks + 1, 0)
        sizes = np.arange(1, len(streaks) + 1)
        is_repeated = streaks // sizes + 1 >= params.min_count
        self._recent = np.append(token_id, self._recent)[: params.max_pattern_size]
        self._streaks = np.append(streaks, 0)[: params.max_pattern_size]
        return bool(is_repeated[max(params.min_pattern_size - 1, 0) :].any())
