"""Finds its way in a JSON schema, which may be malformed."""

from typing import Any

Schema = dict[str, Any]


def as_dict(value: Any) -> Schema:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def referent(root: Schema, reference: str) -> Schema:
    """Return what a reference within the document points to, or an empty schema."""
    target = root if reference.startswith("#") else {}
    for key in reference.split("/")[1:]:
        target = as_dict(target.get(key.replace("~1", "/").replace("~0", "~")))
    return target


def rebased(node: Any, base: str) -> Any:
    """Return a schema that can stand at `base` inside another: its references to itself follow it there."""
    if isinstance(node, list):
        return [rebased(item, base) for item in node]
    if not isinstance(node, dict):
        return node
    moved = {key: rebased(value, base) for key, value in node.items()}
    target = node.get("$ref")
    if isinstance(target, str) and target.startswith("#"):
        moved["$ref"] = base + target[1:]
    return moved
