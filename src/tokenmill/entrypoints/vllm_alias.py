"""Answers `import vllm` with tokenmill. Only the `vllm.py` that `cli/alias.py` writes ever calls this."""

import importlib
import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import NoReturn

import tokenmill
from tokenmill.api.vllm_modules import MODULES, VLLM_VERSION
from tokenmill.cli.main import main
from tokenmill.entrypoints.vllm_internals import INTERNALS

_LAUNCHERS = {
    "vllm.entrypoints.api_server": "tokenmill.entrypoints.api_server",
    "vllm.entrypoints.openai.api_server": "tokenmill.entrypoints.openai.api_server",
    "vllm.entrypoints.openai.run_batch": "tokenmill.entrypoints.openai.run_batch",
    "vllm.entrypoints.cli.main": "tokenmill",
}
_MEMBERS: dict[str, dict[str, object]] = {
    **{f"vllm.{path}": members for path, members in (MODULES | INTERNALS).items()},
    "vllm": {name: getattr(tokenmill, name) for name in ("__all__", *tokenmill.__all__)},
    "vllm.version": {"__version__": VLLM_VERSION},
    "vllm.entrypoints.cli.main": {"main": main},  # what an installed vLLM's own command imports
}


def install() -> None:
    if "vllm" not in sys.modules:
        sys.exit("`python -m vllm` is not a launcher. Run `vllm serve MODEL`.")
    finder = _Finder()
    sys.meta_path.insert(0, finder)
    root = sys.modules["vllm"]
    finder.exec_module(root)
    vars(root).update(_MEMBERS["vllm.version"])
    for path in MODULES:  # programs reach `vllm.outputs` and the like without importing them
        importlib.import_module(f"vllm.{path}")


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("vllm."):
            return None
        if not _is_module_or_package(name):
            # With `name=`, a failing `from vllm import x` would replace this message with Python's own.
            raise ModuleNotFoundError(_missing_message(name))
        return ModuleSpec(name, self, origin=__file__, is_package=name not in _LAUNCHERS)

    def exec_module(self, module: ModuleType) -> None:
        def refuse(name: str) -> NoReturn:
            raise AttributeError(_missing_message(f"{module.__name__}.{name}"))

        # With a `__path__`, importing a name that the module lacks comes to `find_spec` too.
        vars(module).update(_MEMBERS.get(module.__name__, {}), __path__=[], __getattr__=refuse)

    def get_code(self, name: str) -> CodeType:
        """Return what `python -m` runs."""
        return compile(f"import runpy; runpy.run_module({_LAUNCHERS[name]!r}, run_name=__name__)", name, "exec")


def _is_module_or_package(name: str) -> bool:
    return any(known == name or known.startswith(f"{name}.") for known in (*_MEMBERS, *_LAUNCHERS))


def _missing_message(name: str) -> str:
    return (
        f"tokenmill stands in for vllm here, and has no {name}. It has vLLM's public interface, not its internals: "
        "see docs/from-vllm.md. Change the program to do without it, or run it on vLLM."
    )
