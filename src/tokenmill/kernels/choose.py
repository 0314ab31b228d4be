"""Picks the kernels that can run on a device."""

import torch

from tokenmill.core.log import logger
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.invariant import InvariantKernels


def choose_kernels(device: torch.device) -> Kernels:
    if device.type != "cuda":
        return Kernels()
    try:
        if torch.cuda.get_device_capability(device) < (8, 0):
            raise RuntimeError("Triton needs compute capability 8.0 or later")
        from tokenmill.kernels.gpu.card import launch_nothing
        from tokenmill.kernels.gpu.interface import TritonKernels

        launch_nothing()  # only a real launch shows that Triton has all it needs, such as a C compiler
    except Exception as error:
        logger.warning(
            "Triton cannot run here (%s), so slower PyTorch operators serve, without CUDA graphs. "
            "On a card from 2020 or later, install triton, a C compiler and Python's headers.",
            str(error).strip().partition("\n")[0],
        )
        return Kernels()
    return TritonKernels(may_give_way=True)


def invariant_form_of(kernels: Kernels) -> Kernels:
    if kernels.name == Kernels.name:
        return InvariantKernels()
    from tokenmill.kernels.gpu.invariant import InvariantTritonKernels

    return InvariantTritonKernels()
