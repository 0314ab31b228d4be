"""Writes the files that make tokenmill answer to the name vllm. The wheel has none, so it shadows no vLLM.

`python -m tokenmill.cli.alias` puts them into the environment for good, as the Dockerfile does.
"""

import importlib.util
import os
import shlex
import sys
import sysconfig
from pathlib import Path

from tokenmill.api.vllm_modules import VLLM_VERSION

_MODULE = "from tokenmill.entrypoints.vllm_alias import install as _install\n\n_install()\n"
_METADATA = f"Metadata-Version: 2.1\nName: vllm\nVersion: {VLLM_VERSION}\nSummary: An alias of tokenmill\n"


def write_alias(modules: Path, commands: Path) -> None:
    """Write into a folder for Python's path, and one for the shell's."""
    _write(modules / "vllm.py", _MODULE, 0o644)
    _write(modules / f"vllm-{VLLM_VERSION}.dist-info" / "METADATA", _METADATA, 0o644)  # libraries look for this first
    _write(commands / "vllm", f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m tokenmill "$@"\n', 0o755)


def _write(path: Path, text: str, mode: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{os.urandom(8).hex()}")  # renamed into place, since another run may be reading the file
    draft.write_text(text)
    draft.chmod(mode)
    draft.replace(path)


if __name__ == "__main__":
    if found := importlib.util.find_spec("vllm"):
        sys.exit(f"This environment has a vllm already ({found.origin}). Uninstall it, or use `tokenmill run`.")
    write_alias(Path(sysconfig.get_path("purelib")), Path(sysconfig.get_path("scripts")))
