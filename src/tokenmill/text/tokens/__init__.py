"""Turns plain text into tokens, and tokens back into text as they arrive."""
