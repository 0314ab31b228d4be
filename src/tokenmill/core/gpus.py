"""Asks the NVIDIA driver about GPUs, which takes milliseconds where importing torch takes seconds."""

import ctypes
import os

from tokenmill.core.config import is_set

SHARE_GPUS = "TOKENMILL_SHARE_GPUS"  # lets ranks outnumber the GPUs, to try a layout out


def let_nccl_share_gpus() -> None:
    """NCCL refuses two ranks on one card of one machine. As machines of their own, they talk over sockets."""
    if is_set(SHARE_GPUS):
        os.environ["NCCL_HOSTID"] = f"tokenmill-{os.uname().nodename}-{os.getpid()}"
        os.environ.setdefault("NCCL_IB_DISABLE", "1")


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
