"""Asks the NVIDIA driver about GPUs, which takes milliseconds where importing torch takes seconds."""

import ctypes
import os


def has_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        driver = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    status = driver.nvmlInit_v2()
    if status != 0:
        return False
    count = ctypes.c_uint()
    driver.nvmlDeviceGetCount_v2(ctypes.byref(count))
    driver.nvmlShutdown()
    return count.value > 0
