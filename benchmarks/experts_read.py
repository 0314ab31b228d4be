"""Count the experts that a workload reads: python benchmarks/experts_read.py MODEL WORKLOAD...

With few tokens an expert, a step's time is that of reading the chosen experts, so their number sets its limit.
"""

import json
import sys
from typing import Any
from unittest import mock

import torch
from workloads import WORKLOADS, Benchmark

from tokenmill.kernels.gpu import router
from tokenmill.kernels.gpu.portable import PortableKernels
from tokenmill.kernels.routing import Assignment

# On the device, so that a step's graph counts too.
num_calls = torch.zeros((), dtype=torch.int64, device="cuda")
num_chosen = torch.zeros_like(num_calls)


def route_and_count(*args: Any) -> Assignment:
    assignment = router.route(*args)
    experts = torch.arange(assignment.num_experts, device="cuda")
    num_chosen.add_((assignment.experts.view(-1, 1) == experts).any(0).sum())
    num_calls.add_(1)
    return assignment


def main() -> None:
    model, *names = sys.argv[1:]
    with mock.patch.object(PortableKernels, "route", staticmethod(route_and_count)):
        workloads = [WORKLOADS[name] for name in names]
        benchmark = Benchmark("tokenmill", model, workloads, engine_in_process=True, kv_cache_memory_bytes="24G")
    for name, workload in zip(names, workloads, strict=True):
        num_calls.zero_()
        num_chosen.zero_()
        benchmark.run(workload)
        mean = float(num_chosen / num_calls)
        print(json.dumps({"workload": name, "layers run": int(num_calls), "experts a layer": round(mean, 1)}))


if __name__ == "__main__":
    main()
