"""The PyTorch twins: the CPU path, the fallback for GPUs without Triton, and the kernels' contracts."""
