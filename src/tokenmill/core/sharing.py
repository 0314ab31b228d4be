"""Sends only once what neighbouring sequences have in common, such as the prompt of n samples."""

import itertools
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tokenmill.core.messages import Command, NewRequest

# The fields that may be large, each with what stands in its place when it is shared.
_REQUEST_BLANKS: dict[str, Any] = {
    "token_ids": [],
    "stop_token_ids": frozenset(),
    "spans": [],
    "block_digests": [],
    "cache_salt": b"",
    "grammar": None,
}
_SAMPLING_BLANKS: dict[str, Any] = {
    "masked_until_min_tokens": [],
    "logit_bias": {},
    "allowed_tokens": None,
    "bad_words": [],
    "logprob_token_ids": [],
}


class Sibling(Struct, frozen=True, tag=True):
    """A sequence without the fields that it shares with the one before it in the same message."""

    request: NewRequest
    shared: list[str]
    shared_sampling: list[str]


def pack(commands: list[Command]) -> list[Command | Sibling]:
    packed: list[Command | Sibling] = list(commands[:1])
    for previous, command in itertools.pairwise(commands):
        if isinstance(previous, NewRequest) and isinstance(command, NewRequest):
            packed.append(_to_sibling(command, previous))
        else:
            packed.append(command)
    return packed


def unpack(packed: list[Command | Sibling]) -> list[Command]:
    commands: list[Command] = []
    for each in packed:
        if isinstance(each, Sibling):
            previous = commands[-1]
            assert isinstance(previous, NewRequest)
            commands.append(_from_sibling(each, previous))
        else:
            commands.append(each)
    return commands


def _to_sibling(request: NewRequest, previous: NewRequest) -> Sibling:
    blanks = _blanks_for_shared(request, previous, _REQUEST_BLANKS)
    sampling_blanks = _blanks_for_shared(request.sampling, previous.sampling, _SAMPLING_BLANKS)
    sampling = replace(request.sampling, **sampling_blanks)
    return Sibling(replace(request, sampling=sampling, **blanks), list(blanks), list(sampling_blanks))


def _from_sibling(sibling: Sibling, previous: NewRequest) -> NewRequest:
    sampling = replace(sibling.request.sampling, **_fields(previous.sampling, sibling.shared_sampling))
    return replace(sibling.request, sampling=sampling, **_fields(previous, sibling.shared))


def _blanks_for_shared(one: Struct, other: Struct, blanks: dict[str, Any]) -> dict[str, Any]:
    """Only the very same object counts as shared. Comparing contents would cost as much as sending them."""
    return {name: blank for name, blank in blanks.items() if getattr(one, name) is getattr(other, name)}


def _fields(source: Struct, names: list[str]) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}
