"""Spreads requests over several servers, and splits prefill from decoding."""
