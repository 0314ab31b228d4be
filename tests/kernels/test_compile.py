import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


# Each takes two or three minutes. sm_86 is left out: it has the instructions of sm_80, and the shared memory of sm_89.
CARDS = [(80, 163), (89, 99), (90, 227), (100, 227), (120, 99)]


ONLY_ON_HOPPER = ["_prefill", "_slim", "_unpacking", "_wide", "_place_pairs", "_spread_rows", "_round_groups"]


def run_script(name, *arguments):
    path = os.pathsep.join([str(HERE.parent), *sys.path])
    env = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    command = [sys.executable, HERE / name, *map(str, arguments)]
    return json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [89, 90])
def test_the_rehearsal_meets_every_variant_of_the_products(capability):
    assert run_script("list_unrehearsed.py", capability) == []


@pytest.mark.timeout(900)
@pytest.mark.slow
@pytest.mark.parametrize(("capability", "shared_kib"), CARDS)
def test_every_kernel_compiles_within_the_cards_shared_memory(capability, shared_kib):
    result = run_script("compile_for_card.py", capability, shared_kib)
    is_used = dict.fromkeys(ONLY_ON_HOPPER, capability == 90) | {"_round_rows": capability >= 89}
    assert {name for name, _ in result["compiled"]} == {name for name in result["kernels"] if is_used.get(name, True)}
    assert [(name, size) for name, size in result["compiled"] if size > shared_kib << 10] == []
