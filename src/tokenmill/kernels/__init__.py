"""Device operations: Triton kernels, each with a PyTorch twin of the same signature."""
