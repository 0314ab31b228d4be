"""The Triton kernels. Each one's contract is the docstring of its twin."""
