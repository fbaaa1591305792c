"""Notices an output that has fallen into a loop."""

import numpy as np

from snugllm.sampling_params import RepetitionDetectionParams


class RepetitionDetector:
    def __init__(self, params: RepetitionDetectionParams) -> None:
        # Entry `i` of each array is for patterns of `i + 1` tokens.
        sizes = np.arange(1, params.max_pattern_size + 1)
        self._earlier = np.full(len(sizes), -1, np.int32)
        self._num_matches = np.zeros(len(sizes), np.int32)
        self._needed = np.where(
            sizes < params.min_pattern_size, np.inf, sizes * (params.min_count - 1.0)
        )

    def is_looping(self, token_id: int) -> bool:
        """Takes each of the output's tokens in turn."""
        self._num_matches = (self._num_matches + 1) * (self._earlier == token_id)
        self._earlier[1:] = self._earlier[:-1]
        self._earlier[:1] = token_id
        return bool((self._num_matches >= self._needed).any())
