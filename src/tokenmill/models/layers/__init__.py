"""The parts of a decoder. Each loads its own weights, and computes through the kernels."""
