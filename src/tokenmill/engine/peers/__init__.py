"""Disaggregated prefill: a consumer asks producers for blocks by their hashes, and computes what does not arrive."""
