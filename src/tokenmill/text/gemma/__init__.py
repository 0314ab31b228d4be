"""Gemma 4's conversations: what its chat template needs, and the notation of its tool calls."""
