"""The Triton kernels. Each one's contract is the docstring of its twin."""

import os

# The kernels are tuned with fused multiply-adds. Triton 3.9 warns that it will stop fusing them unless asked.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
