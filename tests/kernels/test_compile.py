import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


# Each takes about two minutes. sm_86 is left out: it has the instructions of sm_80, and the shared memory of sm_89.
CARDS = [(80, 163), (89, 99), (90, 227), (100, 227), (120, 99)]


@pytest.mark.timeout(900)
@pytest.mark.slow
@pytest.mark.parametrize(("capability", "shared_kib"), CARDS)
def test_every_kernel_compiles_within_the_cards_shared_memory(capability, shared_kib):
    path = os.pathsep.join([str(HERE.parent), *sys.path])
    env = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    command = [sys.executable, HERE / "compile_for_card.py", str(capability), str(shared_kib)]
    result = json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)
    is_used = {"_round_to_fp8": capability >= 89, "_prefill": capability == 90}
    assert {name for name, _ in result["compiled"]} == {name for name in result["kernels"] if is_used.get(name, True)}
    assert [(name, size) for name, size in result["compiled"] if size > shared_kib << 10] == []
