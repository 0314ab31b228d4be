"""Runs OpenAI batch files through the same code as the routes."""
