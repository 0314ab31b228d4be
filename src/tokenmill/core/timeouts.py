"""How long a process may take before it counts as lost."""

import math
import os

from tokenmill.core.errors import ConfigError

BEAT_S = 0.5  # between a process's signs of life
FIRST_WORD_S = 300  # for a process to start, on a busy or distant machine
SILENCE = "TOKENMILL_RANK_TIMEOUT_SECONDS"
STEP = "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"
START = "TOKENMILL_START_TIMEOUT_SECONDS"
CALL = "TOKENMILL_CALL_TIMEOUT_SECONDS"
NODE = "TOKENMILL_NODE_TIMEOUT_SECONDS"
_DEFAULTS = {SILENCE: 60, STEP: 300, START: 3600, CALL: 1800, NODE: 300}


def seconds(variable: str) -> float:
    try:
        value = float(os.environ.get(variable) or _DEFAULTS[variable])
    except ValueError:
        value = math.nan
    if not value > 0:
        raise ConfigError(f"{variable} must be a number of seconds above 0.")
    return value
