"""The progress bar of an offline call."""

import threading
import time
from collections.abc import Callable
from typing import Any

from tokenmill.core.messages import Stats
from tokenmill.core.progress import ProgressBar

_REFRESH_S = 0.25


def _bar_with_private_lock() -> Callable[..., Any]:
    """Ctrl+C during a redraw leaves tqdm's lock held. Were it the shared one, other threads' bars would hang."""
    return type("Bar", (ProgressBar,), {"_lock": threading.RLock(), "monitor_interval": 0})


class Progress:
    """Counts finished prompts, and shows token rates that move while long requests are still running."""

    def __init__(self, use_tqdm: bool | Callable[..., Any], num_prompts: int, stats: Stats) -> None:
        self._bar = None
        if use_tqdm:
            make_bar = use_tqdm if callable(use_tqdm) else _bar_with_private_lock()
            self._bar = make_bar(total=num_prompts, desc="Processed prompts", dynamic_ncols=True)
        self._start_stats = stats
        self._start_time = time.perf_counter()
        self._refresh_time = self._start_time

    def update(self, num_finished: int, stats: Stats) -> None:
        if self._bar is None:
            return
        now = time.perf_counter()
        is_due = now - self._refresh_time > _REFRESH_S
        if num_finished or is_due:
            elapsed_s = now - self._start_time
            rate_in = (stats.num_prompt_tokens - self._start_stats.num_prompt_tokens) / elapsed_s
            rate_out = (stats.num_generated_tokens - self._start_stats.num_generated_tokens) / elapsed_s
            self._bar.set_postfix_str(f"input: {rate_in:,.1f} toks/s, output: {rate_out:,.1f} toks/s", refresh=is_due)
            self._bar.update(num_finished)
        if is_due:
            self._refresh_time = now

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
