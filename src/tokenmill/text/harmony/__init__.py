"""Harmony, the format of gpt-oss's conversations."""
