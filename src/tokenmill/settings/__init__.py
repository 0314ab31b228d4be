"""Turns arguments and flags, in every spelling, into one configuration."""
