"""Run a Python program that imports vllm, unchanged, on tokenmill."""

import argparse
import hashlib
import os
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from tokenmill.cli.alias import write_alias
from tokenmill.core.model_files import expand_home

USAGE = "tokenmill run (SCRIPT | -m MODULE | -c CODE) [ARGUMENT ...]"


def become_program(parser: argparse.ArgumentParser, argv: list[str]) -> NoReturn:
    """Replace this process with Python, so that arguments, signals and the exit status are the program's own."""
    if argv[:1] in (["-h"], ["--help"]):
        parser.parse_args(argv[:1])  # prints the help, and exits
    if argv in ([], ["-m"], ["-c"]):
        parser.error("Name a script, or a module after -m.")
    if argv[0].startswith("-") and not argv[0].startswith(("-m", "-c")):  # some, such as -I, would drop the alias
        parser.error(f"{argv[0]} is not an option. Give Python's options as variables, such as PYTHONUNBUFFERED=1.")
    folder = _alias_folder()
    python_path = [str(folder)]
    if inherited := os.environ.get("PYTHONPATH"):
        python_path.append(inherited)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(python_path),
        "PATH": os.pathsep.join([str(folder / "bin"), *os.get_exec_path()]),
    }
    os.execve(sys.executable, [sys.executable, *argv], environment)


def _alias_folder() -> Path:
    """The files must outlive this process, so every run of one interpreter shares a folder."""
    cache = expand_home(os.environ.get("XDG_CACHE_HOME") or "~/.cache").absolute()
    interpreter_hash = hashlib.sha256(os.fsencode(sys.executable)).hexdigest()
    folder = cache / "tokenmill" / f"alias-{interpreter_hash[:12]}"
    try:
        write_alias(folder, folder / "bin")
    except OSError:  # containers often have no home to write in
        folder = Path(tempfile.mkdtemp(prefix="tokenmill-alias-"))
        write_alias(folder, folder / "bin")
    return folder
