"""Where each of a checkpoint's tensors went, so that an update can put new values in the same places."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tokenmill.core.errors import ConfigError, suggestion
from tokenmill.models.loading.checkpoint import StoredTensor

Tensors = dict[str, StoredTensor]  # by name


class Form(NamedTuple):
    """What a tensor must be like, to take the place of the checkpoint's."""

    shape: tuple[int, ...]
    packed_dtype: torch.dtype | None  # None allows any float of 16 bits or more


@dataclass(frozen=True, slots=True, eq=False)
class Writer:
    """Cuts, repacks and joins some tensors as the start did, and leaves the result where the model has it."""

    names: tuple[str, ...]
    write: Callable[[], object]


@dataclass(kw_only=True, eq=False)
class Weights:
    """Of one model, tower or drafter, on this rank."""

    select: Callable[[Tensors], Tensors]  # those that are meant for it, under the names that its writers know
    is_unused: Callable[[str], bool]  # whether a tensor is rightly without a writer
    run: Callable[[list[Writer], Tensors], None]
    forms: dict[str, Form] = field(default_factory=dict)
    writers: dict[str, list[Writer]] = field(default_factory=dict)  # by each name that they read
    tensors: dict[int, Tensor] = field(default_factory=dict)  # all that the writers write to, by identity
    ties: dict[str, Tensor] = field(default_factory=dict)  # tensors that the model has only as another's copy
    _tied_rows: dict[str, Tensor] = field(default_factory=dict)  # the first of each that has come
    _pieces: Tensors = field(default_factory=dict)  # they wait for the rest of what their writer reads

    def add(self, writer: Writer, targets: Iterable[Tensor]) -> None:
        for name in writer.names:
            self.writers.setdefault(name, []).append(writer)
        self.tensors.update((id(target), target) for target in targets)

    def check(self, given: Tensors) -> None:
        """Refuse a tensor that does not fit. None is read."""
        for name, tensor in self.select(given).items():
            form = self.forms.get(name)
            if form is None and not self.is_unused(name):
                raise ConfigError(f"The model has no tensor {tensor.name}.{suggestion(name, self.forms)}")
            if form is not None and form != Form(tensor.shape, tensor.packed_dtype):
                raise ConfigError(
                    f"The tensor {name} must be {form.packed_dtype or 'floats of 16 bits or more'} of shape "
                    f"{list(form.shape)}, but {tensor.name} gives {tensor.dtype} {list(tensor.shape)}."
                )

    def write(self, given: Tensors, written: list[str]) -> None:
        """Write tensors that have passed `check`. Their names join `written` first, in case that fails halfway."""
        selected = self.select(given)
        self._tied_rows |= {name: selected[name].read()[0].clone() for name in self.ties if name in selected}
        new = {name: tensor for name, tensor in selected.items() if name in self.writers}
        tensors = self._pieces | new
        writers = dict.fromkeys(writer for name in new for writer in self.writers[name])
        complete = [writer for writer in writers if all(name in tensors for name in writer.names)]
        names = {name for writer in complete for name in writer.names}
        written += names
        self.run(complete, tensors)
        # A piece is copied, since the sender may use its memory for the next tensors.
        copies = {name: _copy_of(tensor) for name, tensor in new.items() if name not in names}
        self._pieces = {name: tensor for name, tensor in self._pieces.items() if name not in names} | copies

    def awaited(self) -> set[str]:
        """Return the tensors that must still come, because they are written together with one that has."""
        needed = {name for piece in self._pieces for writer in self.writers[piece] for name in writer.names}
        return needed - self._pieces.keys()

    def check_ties(self) -> None:
        """Call this once all of an update has come."""
        rows = self._tied_rows
        self._tied_rows = {}
        for name, row in rows.items():
            if not self.ties[name][0].equal(row.to(self.ties[name])):
                raise ConfigError(
                    f"{name} differs from the embeddings, which this engine has tied it to. "
                    'Start with hf_overrides={"tie_word_embeddings": false}.'
                )

    def forget_pieces(self) -> None:
        self._tied_rows = {}
        self._pieces = {}


def _copy_of(tensor: StoredTensor) -> StoredTensor:
    return replace(tensor, file=tensor.read().clone(), place=None, is_transposed=False)
