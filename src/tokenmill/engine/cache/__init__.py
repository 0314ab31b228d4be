"""The KV cache as the scheduler sees it: blocks on the device, and evicted ones in host memory."""
