"""Lets updates reach the parameters of a model that runs through transformers' modules."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from tokenmill.models.loading.weights import Form, Tensors, Weights, Writer


class TransformersWeights:
    """A tensor may come under its module's name, or under the one that a checkpoint has for it or for a part of it."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._given: Tensors = {}
        self._own_names: set[str] = set()
        self.weights = Weights(select=self._select, is_unused=self._is_tied, run=self._run)
        self._tied: set[str] = set()
        seen = set()
        for name, tensor in model.state_dict(keep_vars=True).items():
            if id(tensor) in seen:
                self._tied |= {name, *self._as_stored(name, tensor.to("meta"))}
                continue
            seen.add(id(tensor))
            self._own_names.add(name)
            parts = self._as_stored(name, tensor.to("meta"))
            for stored_name, part in parts.items():
                self.weights.forms[stored_name] = Form(
                    tuple(part.shape), None if part.is_floating_point() else part.dtype
                )
                write = functools.partial(self._write, name, tensor, stored_name)
                self.weights.add(Writer((stored_name,), write), [tensor])

    def _as_stored(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        return revert_weight_conversion(self._model, {name: tensor})

    def _select(self, given: Tensors) -> Tensors:
        selected: Tensors = {}
        for name, tensor in given.items():
            prefixed = f"{self._model.base_model_prefix}.{name}"
            if prefixed in self.weights.forms:
                name = prefixed
            if name in self._own_names and name not in self.weights.forms:
                parts = self._as_stored(name, tensor.read())
                selected |= {stored_name: tensor.of(stored_name, part) for stored_name, part in parts.items()}
            else:
                selected[name] = tensor
        return selected

    def _is_tied(self, name: str) -> bool:
        return name in self._tied

    @torch.no_grad()
    def _run(self, writers: list[Writer], tensors: Tensors) -> None:
        self._given = tensors
        for writer in writers:
            writer.write()
        self._given = {}

    def _write(self, name: str, target: Tensor, stored_name: str) -> None:
        new = self._given[stored_name].read()
        part = self._as_stored(name, target.detach())[stored_name]
        if part.untyped_storage().data_ptr() == target.untyped_storage().data_ptr():
            part.copy_(new)
        else:  # cutting it out makes a copy. Cutting out the elements' indices shows where they belong
            indices = torch.arange(target.numel(), device=target.device).view(target.shape)
            target.view(-1)[self._as_stored(name, indices)[stored_name]] = new.to(target)
