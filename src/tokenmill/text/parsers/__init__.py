"""Splits a reply into reasoning, content and tool calls as its text arrives."""
