"""Checks structured-output constraints, and turns them into the grammars that the engine follows."""

import contextlib
import functools
import json
import signal
import subprocess
from typing import Any

from tokenmill.core import checks
from tokenmill.core.children import start_python
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.structured_outputs import StructuredOutputsParams
from tokenmill.text import grammar_compiler

MAX_GRAMMAR_CHARACTERS = 1 << 20
_MAX_IDLE_COMPILERS = 4
_PARAM = "structured_outputs"


class Grammars:
    """Any number of threads may compile at once. Each gets a compiler process of its own, and waits only for it."""

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[str]] = []
        self._compile_cached = functools.lru_cache(maxsize=128)(self._compile_line)

    def compile(self, params: StructuredOutputsParams, compact_json: bool = False) -> str:
        kind, constraint = _checked_constraint(params)
        options = _json_options(params, compact_json) if kind == "json" else {}
        try:
            line = json.dumps([kind, constraint, options])
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequestError(f"The schema is not plain JSON: {error}", _PARAM) from None
        if len(line) > MAX_GRAMMAR_CHARACTERS:
            raise checks.refuse(_PARAM, f"at most {MAX_GRAMMAR_CHARACTERS} characters long", len(line))
        return self._compile_cached(line)

    def close(self) -> None:
        while self._idle:
            _stop(self._idle.pop())

    def _compile_line(self, line: str) -> str:
        try:
            compiler = self._idle.pop()
        except IndexError:
            compiler = _start()
        assert compiler.stdin and compiler.stdout
        answer = ""
        try:
            with contextlib.suppress(BrokenPipeError):
                print(line, file=compiler.stdin, flush=True)
                answer = compiler.stdout.readline()
        finally:
            if answer and len(self._idle) < _MAX_IDLE_COMPILERS:
                self._idle.append(compiler)
            else:
                _stop(compiler)
        if not answer:
            is_slow = compiler.returncode == -signal.SIGALRM
            cause = f"takes over {grammar_compiler.TIME_LIMIT_S} s to compile" if is_slow else "is too deep to compile"
            raise InvalidRequestError(f"The grammar {cause}. Simplify it.", _PARAM)
        result = json.loads(answer)
        if "error" in result:
            raise InvalidRequestError(f"The schema or grammar is not valid: {result['error'][:500]}", _PARAM)
        return result["grammar"]


def _checked_constraint(params: StructuredOutputsParams) -> tuple[str, Any]:
    """Return the kind of constraint and its value, as the compiler takes them."""
    kind, constraint = params.constraint()
    if kind == "json_object":
        return "json", {"type": "object"}
    if kind == "json":
        if hasattr(constraint, "model_json_schema"):
            constraint = constraint.model_json_schema()
        if not isinstance(constraint, dict | str):
            raise checks.refuse("json", "a JSON schema, as a dict, as text or as a pydantic model", constraint)
    elif kind == "choice":
        constraint = checks.items("choice", constraint, "strings")
        if not constraint or not all(isinstance(choice, str) for choice in constraint):
            raise checks.refuse("choice", "a list of at least one string", constraint)
    elif not isinstance(constraint, str) or not constraint:
        raise checks.refuse(kind, "a string that is not empty", constraint)
    return kind, constraint


def _json_options(params: StructuredOutputsParams, compact_json: bool) -> dict[str, Any]:
    if params.whitespace_pattern:
        return {"whitespace_pattern": params.whitespace_pattern}
    if compact_json or params.disable_any_whitespace or params.whitespace_pattern == "":
        return {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    return {}


def _start() -> subprocess.Popen[str]:
    """Run it as a file, which spares it importing the package. It ends when its input closes."""
    pipe = subprocess.PIPE
    return start_python(grammar_compiler.__file__, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)


def _stop(compiler: subprocess.Popen[str]) -> None:
    compiler.kill()
    with contextlib.suppress(BrokenPipeError):
        compiler.communicate()
