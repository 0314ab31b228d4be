"""How many tokens a step may take. That falls when memory runs out, and slowly recovers."""

MIN_STEP_TOKENS = 16
_STEPS_BEFORE_GROWTH = 1000  # a failure has everyone recomputed, so it must stay rare


class StepSize:
    def __init__(self, max_step_tokens: int) -> None:
        self.num_tokens = max_step_tokens
        self._max_step_tokens = max_step_tokens
        self._num_successes = 0

    def shrink(self, num_failed_tokens: int) -> None:
        half = min(self.num_tokens, num_failed_tokens) // 2
        self.num_tokens = min(max(half, MIN_STEP_TOKENS), self.num_tokens)
        self._num_successes = 0

    def restore(self) -> None:
        self.num_tokens = self._max_step_tokens

    def note_success(self) -> None:
        self._num_successes += 1
        if self._num_successes % _STEPS_BEFORE_GROWTH == 0:
            self.num_tokens = min(2 * self.num_tokens, self._max_step_tokens)
