"""Anthropic's Messages protocol: what its requests mean as a chat."""
