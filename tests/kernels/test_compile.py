import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


# Each takes two minutes. sm_86 is left out: it has the instructions of sm_80, and the shared memory of sm_89.
@pytest.mark.parametrize(("capability", "shared_kib"), [(80, 163), (89, 99), (90, 227)])
def test_every_kernel_compiles_within_the_cards_shared_memory(capability, shared_kib):
    path = os.pathsep.join([str(HERE.parent), *sys.path])
    env = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    command = [sys.executable, HERE / "compile_for_card.py", str(capability), str(shared_kib)]
    result = json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)
    needs_newer = {name for name, least in {"_round_to_fp8": 89, "_prefill": 90}.items() if capability < least}
    assert {name for name, _ in result["compiled"]} == set(result["kernels"]) - needs_newer
    assert [(name, size) for name, size in result["compiled"] if size > shared_kib << 10] == []
