"""Derives command-line flags from typed fields."""

import argparse
import json
import types
import typing
from typing import Any

_SHORT_FLAGS = {
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "quantization": "-q",
}


def add_flag(group: Any, name: str, annotation: Any, default: Any, description: str | None) -> None:
    """Add --some-name, and --some_name out of sight. Without a description, both stay out of the help."""
    kinds = typing.get_args(annotation) if isinstance(annotation, types.UnionType) else (annotation,)
    kind = typing.get_origin(kinds[0]) or kinds[0]
    options: dict[str, Any] = {"dest": name, "default": default}
    if kind is list:
        options |= {"nargs": "+", "type": typing.get_args(kinds[0])[0]}
    elif kind is dict:
        options |= {"type": _json, "metavar": "JSON"}
    elif kind is bool:
        options["action"] = argparse.BooleanOptionalAction
    else:
        options |= {"type": str if str in kinds else kind, "metavar": "TEXT" if kind is str else "N"}

    if description and default is not None and kind is not bool:
        description += f" (default: {default})"
    shown = [f"--{name.replace('_', '-')}", *([_SHORT_FLAGS[name]] if name in _SHORT_FLAGS else [])]
    group.add_argument(*shown, help=description or argparse.SUPPRESS, **options)
    if "_" in name:
        group.add_argument(f"--{name}", help=argparse.SUPPRESS, **options)
        if kind is bool:
            group.add_argument(f"--no_{name}", dest=name, action="store_false", default=default, help=argparse.SUPPRESS)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"expected JSON, such as '{{\"key\": 1}}' ({error})") from None
