"""The caller's description of the form that an output must have."""

from dataclasses import dataclass
from typing import Any, Self

from tokenmill.core.errors import InvalidRequestError

_CONSTRAINTS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")


@dataclass
class StructuredOutputsParams:
    """One of `json` (a schema), `regex`, `choice`, `grammar` (Lark or GBNF), `json_object` and `structural_tag`."""

    json: Any = None  # a dict, JSON text, or a pydantic model
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None
    disable_additional_properties: bool = False
    structural_tag: str | None = None  # JSON text
    disable_fallback: bool = False  # there is one back end, so these two have no effect
    backend: str | None = None

    def __post_init__(self) -> None:
        if self.disable_additional_properties:
            name = "disable_additional_properties"
            raise InvalidRequestError(f"{name} is not supported. Say it in a schema or a grammar.", name)
        self.constraint()

    @classmethod
    def from_optional(cls, **fields: Any) -> Self | None:
        """Return None if no constraint is given."""
        return cls(**fields) if any(fields.get(name) not in (None, False) for name in _CONSTRAINTS) else None

    def constraint(self) -> tuple[str, Any]:
        """Return the name and the value of the one that is given."""
        values = {name: getattr(self, name) for name in _CONSTRAINTS}
        given = [(name, value) for name, value in values.items() if value is not None and value is not False]
        if len(given) != 1:
            message = f"structured_outputs needs exactly one of {', '.join(_CONSTRAINTS)}, got {len(given)}."
            raise InvalidRequestError(message, "structured_outputs")
        return given[0]


class GuidedDecodingParams(StructuredOutputsParams):
    """The same, under its old name."""
