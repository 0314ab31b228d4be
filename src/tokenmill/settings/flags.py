"""Arguments as dataclass fields that say what they are for, and the command-line flags derived from them."""

import argparse
import dataclasses
import json
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

Arguments = TypeVar("Arguments")

_SHORT_FLAGS = {
    "tensor_parallel_size": ["-tp", "--tensor-parallel"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
    "quantization": ["-q"],
    "enable_expert_parallel": ["-ep"],
    "speculative_config": ["-sc"],
    "attention_config": ["-ac"],
    "diffusion_config": ["-dc"],
    "decode_context_parallel_size": ["-dcp"],
    "prefill_context_parallel_size": ["-pcp"],
    "data_parallel_rank": ["-dpn"],
    "data_parallel_start_rank": ["-dpr"],
    "data_parallel_size_local": ["-dpl"],
    "data_parallel_address": ["-dpa"],
    "data_parallel_rpc_port": ["-dpp"],
    "data_parallel_backend": ["-dpb"],
    "data_parallel_hybrid_lb": ["-dph"],
    "data_parallel_external_lb": ["-dpe"],
    "data_parallel_multi_port_external_lb": ["-dpm"],
    "api_server_count": ["-asc"],
}


def used(default: Any, description: str) -> Any:
    """An argument that has an effect, and so a line in the help."""
    return dataclasses.field(default=default, metadata={"help": description})


def inert(default: Any = None) -> Any:
    """An argument that cannot change a result here, whatever its value."""
    return dataclasses.field(default=default, metadata={"inert": True})


def only(default: Any = None, *harmless: Any, instead: str | None = None) -> Any:
    """An argument for something that tokenmill does not do. It is refused unless it asks for nothing."""
    return dataclasses.field(default=default, metadata={"only": (None, default, *harmless), "instead": instead})


def add_flags(group: Any, arguments: Any) -> None:
    """Add a flag for each field of a dataclass."""
    for field in dataclasses.fields(arguments):
        add_flag(group, field.name, field.type, field.default, field.metadata.get("help"))


def read_flags(arguments: Callable[..., Arguments], parsed: argparse.Namespace) -> Arguments:
    names = [field.name for field in dataclasses.fields(typing.cast(Any, arguments))]
    return arguments(**{name: getattr(parsed, name) for name in names if hasattr(parsed, name)})


def add_flag(group: Any, name: str, annotation: Any, default: Any, description: str | None) -> None:
    """Add --some-name, and --some_name out of sight. Without a description, both stay out of the help."""
    alternatives = typing.get_args(annotation) if isinstance(annotation, types.UnionType) else (annotation,)
    kind = typing.get_origin(alternatives[0]) or alternatives[0]
    options = {"dest": name, "default": default, **_parsing_options(kind, alternatives)}
    if description and default is not None and kind not in (bool, Any):
        description += f" (default: {default})"
    shown = [f"--{name.replace('_', '-')}", *_SHORT_FLAGS.get(name, [])]
    group.add_argument(*shown, help=description or argparse.SUPPRESS, **options)
    if "_" in name:
        group.add_argument(f"--{name}", help=argparse.SUPPRESS, **options)
        if kind is bool:
            group.add_argument(f"--no_{name}", dest=name, action="store_false", default=default, help=argparse.SUPPRESS)


def _parsing_options(kind: Any, alternatives: tuple[Any, ...]) -> dict[str, Any]:
    """Return argparse's options for a union of types. `kind` is the first of them, without its parameters."""
    if kind is list:
        [item_type] = typing.get_args(alternatives[0])
        return {"nargs": "+", "type": item_type}
    if kind in (dict, Any):
        return {"type": _json, "metavar": "JSON"}
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if dict[str, Any] in alternatives:  # JSON, or an older form of text
        return {"type": str, "metavar": "JSON"}
    return {"type": str if str in alternatives else kind, "metavar": "TEXT" if kind is str else "N"}


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"expected JSON, such as '{{\"key\": 1}}' ({error})") from None
