"""How many tokens a step may take. That falls when memory runs out, and slowly recovers."""

MIN_STEP_TOKENS = 16
_STEPS_BEFORE_GROWTH = 1000  # a failure has everyone recomputed, so it must stay rare


class StepSize:
    def __init__(self, max_tokens: int) -> None:
        self.num_tokens = self._max_tokens = max_tokens
        self._num_successes = 0

    def shrink(self, num_failed_tokens: int) -> bool:
        """Return whether steps can become smaller."""
        before, self._num_successes = self.num_tokens, 0
        self.num_tokens = min(max(min(before, num_failed_tokens) // 2, MIN_STEP_TOKENS), before)
        return self.num_tokens < before

    def restore(self) -> None:
        self.num_tokens = self._max_tokens

    def note_success(self) -> None:
        self._num_successes += 1
        if self._num_successes % _STEPS_BEFORE_GROWTH == 0:
            self.num_tokens = min(2 * self.num_tokens, self._max_tokens)
