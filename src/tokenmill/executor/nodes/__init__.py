"""Ranks on several machines, each of which runs a command of its own."""
