"""Everything that lives on one device: rows, the KV cache, graphs and the sampler."""
