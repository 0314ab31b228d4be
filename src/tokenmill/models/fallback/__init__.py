"""Runs a model that has no built-in family through transformers' own modules."""
