"""vLLM's `python -m` launchers, which run the same commands."""
