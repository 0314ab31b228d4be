"""Writes a conversation as a prompt."""
