"""Gives each operation its fastest form that compiles: a variant in Gluon, the portable kernel, or the twin."""

import importlib
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenmill.core.errors import is_out_of_memory
from tokenmill.core.log import logger
from tokenmill.kernels.gpu.portable import PortableKernels
from tokenmill.kernels.interface import Kernels

Operation = Callable[..., Any]

_OPERATIONS = [name for name, member in vars(PortableKernels).items() if isinstance(member, staticmethod)]
# Each of these modules has a faster form of some operations, under the same names.
_VARIANTS = ("attention_gluon", "delta_gluon", "products_gluon")
# The twins of the other modules read device values on the host, which a CUDA graph cannot.
_WITH_CAPTURABLE_TWINS = {"layers", "linear", "quantized"}


class TritonKernels(PortableKernels):
    """With `may_give_way`, an operation that fails is tried again in its next form, until `stop_giving_way`.

    A module gives way as a whole, since its operations read each other's results.
    """

    def __init__(self, may_give_way: bool = False) -> None:
        self._may_give_way = may_give_way
        self._given_up: set[str] = set()  # modules
        self._reported: set[str] = set()  # kernels
        self._portable_modules = sorted({_module_of(getattr(PortableKernels, name)) for name in _OPERATIONS})
        self._forms: dict[str, list[Operation]] = {name: [getattr(PortableKernels, name)] for name in _OPERATIONS}
        for variant in _VARIANTS:
            self._add_variant(variant)
        self._bind()

    @property
    def can_be_captured(self) -> bool:
        return self._given_up <= {*_VARIANTS, *_WITH_CAPTURABLE_TWINS}

    def usable(self) -> list[int]:
        return [int(module not in self._given_up) for module in (*_VARIANTS, *self._portable_modules)]

    def keep_only(self, usable: list[int]) -> None:
        modules = (*_VARIANTS, *self._portable_modules)
        self._given_up = {module for module, is_usable in zip(modules, usable, strict=True) if not is_usable}

    def stop_giving_way(self) -> None:
        self._may_give_way = False
        self._bind()

    def _add_variant(self, variant: str) -> None:
        try:
            module = importlib.import_module(f"{__package__}.{variant}")
        except Exception as error:
            if not self._may_give_way:
                raise
            self._given_up.add(variant)
            self._report(variant, error, "the portable kernels")
            return
        for name in _OPERATIONS:
            if hasattr(module, name) and _module_of(getattr(module, name)) == variant:
                self._forms[name].insert(0, getattr(module, name))

    def _bind(self) -> None:
        for name in _OPERATIONS:
            setattr(self, name, self._giving_way(name) if self._may_give_way else self._best_form(name))

    def _best_form(self, name: str) -> Operation:
        for form in self._forms[name]:
            if _module_of(form) not in self._given_up:
                return form
        return getattr(Kernels, name)

    def _giving_way(self, name: str) -> Operation:
        """Trying again is safe: an operation that changes its inputs does so in its last kernel."""
        twin = getattr(Kernels, name)

        def operation(*args: Any, **options: Any) -> Any:
            failures: dict[str, Exception] = {}  # by kernel
            while True:
                form = self._best_form(name)
                try:
                    result = form(*args, **options)
                    break
                except Exception as error:
                    if form is twin or is_out_of_memory(error):
                        raise
                    self._given_up.add(_module_of(form))
                    failures[_launcher_of(error)] = error
            for kernel, failure in failures.items():
                self._report(kernel, failure, "PyTorch's operators" if form is twin else "the portable kernels")
            return result

        return operation

    def _report(self, kernel: str, error: Exception, replacement: str) -> None:
        if kernel in self._reported:
            return
        self._reported.add(kernel)
        logger.warning(
            "The kernel %s does not work with this Triton on this GPU (%s), so %s serve instead%s. "
            "That is slower. Please report it, with the output of `tokenmill doctor`.",
            kernel,
            _last_line(error),
            replacement,
            "" if self.can_be_captured else ", without CUDA graphs",
        )


def _module_of(operation: Operation) -> str:
    return operation.__module__.rpartition(".")[2]


def _launcher_of(error: Exception) -> str:
    """Name the innermost of our functions that the error passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if Path(frame.filename).parent == Path(__file__).parent]
    return f"{Path(ours[-1].filename).stem}.{ours[-1].name}"


def _last_line(error: BaseException) -> str:
    """Triton wraps a compiler's error in one for each function on the way, and each starts with source code."""
    while error.__cause__:
        error = error.__cause__
    last_line = str(error).strip().rpartition("\n")[2]
    return f"{type(error).__name__}: {last_line[:200]}"
