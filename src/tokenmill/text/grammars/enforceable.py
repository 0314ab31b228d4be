"""Rewrites a JSON schema into one that a grammar can enforce, and says what is left unenforced."""

import copy
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

from tokenmill.text.grammars.patterns import enforceable_patterns
from tokenmill.text.schemas import Schema, as_dict, as_list, referent

# The keywords whose values are schemas, by their shape.
_SCHEMA_KEYWORDS = ("items", "additionalItems", "additionalProperties", "prefixItems", "anyOf", "oneOf", "allOf")
_NAMED_SCHEMA_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
_BEYOND_GRAMMARS = (
    "not", "if", "then", "else", "contains", "minContains", "maxContains", "dependencies", "dependentRequired",
    "dependentSchemas", "unevaluatedItems", "unevaluatedProperties", "contentSchema",
)  # fmt: skip
_BUILT_IN_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# These say nothing about a value, but llguidance refuses them beside a reference that leads back to itself.
_FOREIGN_NOTE = re.compile(r"discriminator|deprecated|nullable|x-(?!guidance).*")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_ALL_BUT_ARRAYS = {"type": ["null", "boolean", "number", "string", "object"]}
_MAX_BOUND = 9e18  # llguidance counts in 64 bits
_MAX_LISTED_SETS = 400  # enough for every set of five choices, in every order
_MAX_REFERENCE_HOPS = 16


def enforceable(schema: Schema) -> tuple[Schema, set[str]]:
    """Return the schema for the grammar, and the keywords that it does not fully enforce."""
    schema = copy.deepcopy(schema)
    rewriter = _Rewriter(schema)
    for part in _parts_of(schema):
        rewriter.require_tag(part)
    return rewriter.rewrite(schema), rewriter.unenforced


class _Rewriter:
    """What is malformed passes unchanged, for the grammar's compiler to refuse."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self.unenforced: set[str] = set()

    def require_tag(self, schema: Schema) -> None:
        """Make a union's branches write their tag, even if it has a default, so that they can be told apart."""
        branches = [self._resolve(branch) for branch in as_list(schema.get("oneOf"))]
        tag = self._tag(schema, branches)
        if tag is None:
            return
        for branch in branches:
            required = branch.setdefault("required", [])
            if isinstance(required, list) and tag not in required:
                required.append(tag)

    def rewrite(self, given: Any) -> Any:
        if isinstance(given, list):
            return [self.rewrite(each) for each in given]
        if not isinstance(given, dict):
            return given
        schema = dict(given)
        for keyword in _BEYOND_GRAMMARS:
            if keyword in schema:
                self._drop(schema, keyword)
        self._rewrite_unique_items(schema)
        self._rewrite_one_of(schema)
        self._rewrite_property_counts(schema)
        self._rewrite_bounds(schema)
        for keyword in _SCHEMA_KEYWORDS:
            if keyword in schema:
                schema[keyword] = self.rewrite(schema[keyword])
        for keyword in _NAMED_SCHEMA_KEYWORDS:
            if isinstance(schema.get(keyword), dict):
                schema[keyword] = {name: self.rewrite(each) for name, each in schema[keyword].items()}
        self._rewrite_property_names(schema)
        self._rewrite_pattern(schema)
        self._rewrite_format(schema)
        if isinstance(schema.get("$ref"), str):
            schema["$ref"] = re.sub(r"/oneOf(?=/\d)", "/anyOf", schema["$ref"])
        return {keyword: value for keyword, value in schema.items() if not _FOREIGN_NOTE.fullmatch(keyword)}

    def _drop(self, schema: Schema, keyword: str) -> None:
        del schema[keyword]
        self.unenforced.add(keyword)

    def _rewrite_one_of(self, schema: Schema) -> None:
        """A grammar has alternatives, but cannot rule out a value that fits two. A tag tells them apart."""
        branches = schema.get("oneOf")
        if not isinstance(branches, list):
            return
        del schema["oneOf"]
        resolved = [self._resolve(branch) for branch in branches]
        if self._tag(schema, resolved) is None and not _have_distinct_types(resolved):
            self.unenforced.add("oneOf")
        _require_too(schema, {"anyOf": branches})

    def _tag(self, schema: Schema, branches: list[Schema]) -> str | None:
        """Return the property whose value tells the branches apart, if there is one."""
        named = as_dict(schema.get("discriminator")).get("propertyName", schema.get("discriminator"))
        all_properties = [as_dict(branch.get("properties")) for branch in branches]
        if isinstance(named, str) and all(named in properties for properties in all_properties):
            return named
        for name in all_properties[0] if len(branches) > 1 else ():
            choices = [self._choices(properties.get(name)) for properties in all_properties]
            values = [repr(value) for each in choices for value in each]
            if all(choices) and len(set(values)) == len(values):
                return name
        return None

    def _rewrite_unique_items(self, schema: Schema) -> None:
        """A grammar cannot remember items, but it can list the sets of a few choices."""
        is_unique = schema.pop("uniqueItems", False)
        if not is_unique or schema.get("maxItems") in (0, 1):
            return
        choices = self._choices(schema.get("items"))[:_MAX_LISTED_SETS]
        max_items = schema.get("maxItems")
        sizes = range(min(max_items, len(choices)) + 1 if isinstance(max_items, int) else len(choices) + 1)
        if not choices or "prefixItems" in schema or sum(math.perm(len(choices), n) for n in sizes) > _MAX_LISTED_SETS:
            self.unenforced.add("uniqueItems")
            return
        sets = [list(items) for size in sizes for items in itertools.permutations(choices, size)]
        _require_too(schema, {"anyOf": [{"const": items} for items in sets] + [_ALL_BUT_ARRAYS]})

    def _rewrite_property_counts(self, schema: Schema) -> None:
        """llguidance counts properties only where the named ones are all required."""
        required = schema.get("required")
        optional = [name for name in as_dict(schema.get("properties")) if name not in as_list(required)]
        for keyword in ("minProperties", "maxProperties"):
            if keyword in schema and optional:
                self._drop(schema, keyword)

    def _rewrite_bounds(self, schema: Schema) -> None:
        for keyword in _BOUNDS:
            if isinstance(schema.get(keyword), int | float) and not abs(schema[keyword]) < _MAX_BOUND:
                self._drop(schema, keyword)

    def _rewrite_property_names(self, schema: Schema) -> None:
        """Say which keys there may be with the keywords that grammars have."""
        if "propertyNames" not in schema:
            return
        names = self._resolve(schema.pop("propertyNames"))
        values = schema.get("additionalProperties", True)
        choices = [name for name in self._choices(names) if isinstance(name, str)]
        patterns = self._name_patterns(names)
        if choices and "patternProperties" not in schema:
            named = as_dict(schema.get("properties"))
            schema["properties"] = {name: named.get(name, values) for name in choices}
            schema["additionalProperties"] = False
            self._rewrite_property_counts(schema)
        elif patterns and not schema.keys() & {"properties", "patternProperties"}:
            schema["patternProperties"] = {patterns[0]: values}
            schema["additionalProperties"] = False
            if len(patterns) > 1:
                self.unenforced.add("propertyNames")
        elif choices or patterns or "format" in names:
            self.unenforced.add("propertyNames")

    def _name_patterns(self, names: Schema) -> list[str]:
        patterns = self._patterns(names["pattern"]) if isinstance(names.get("pattern"), str) else []
        if uuid := _uuid_pattern(names.get("format")):
            patterns.append(uuid)
        if names.keys() & {"minLength", "maxLength"}:
            patterns.append(f"^(?s:.){{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$")
        return patterns

    def _rewrite_pattern(self, schema: Schema) -> None:
        if isinstance(schema.get("pattern"), str):
            if schema.get("format") in ("time", "date-time"):  # they need a zone, which zod's patterns may rule out
                self._drop(schema, "format")
            for pattern in self._patterns(schema.pop("pattern")):
                _require_too(schema, {"pattern": pattern})
        # pydantic means a dict's pattern for all its keys, though it leaves the others open.
        keyed = as_dict(schema.get("patternProperties"))
        if keyed:
            schema["patternProperties"] = {self._name_pattern(key): value for key, value in keyed.items()}
        if keyed and not schema.keys() & {"properties", "required"}:
            schema.setdefault("additionalProperties", False)

    def _name_pattern(self, pattern: str) -> str:
        """A key can be held to one pattern only."""
        patterns = self._patterns(pattern)
        if len(patterns) > 1:
            self.unenforced.add("pattern")
        return patterns[0] if patterns else ""

    def _patterns(self, pattern: str) -> list[str]:
        patterns, is_exact = enforceable_patterns(pattern)
        if not is_exact:
            self.unenforced.add("pattern")
        return patterns

    def _rewrite_format(self, schema: Schema) -> None:
        if schema.get("format", _BUILT_IN_FORMATS[0]) in _BUILT_IN_FORMATS:
            return
        if uuid := _uuid_pattern(schema["format"]):
            del schema["format"]
            _require_too(schema, {"pattern": uuid})
        elif schema["format"] == "ipvanyaddress":
            del schema["format"]
            _require_too(schema, {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]})
        else:
            self._drop(schema, "format")

    def _choices(self, schema: Any) -> list[Any]:
        """Return the values that a schema lists, if it does."""
        resolved = self._resolve(schema)
        if "const" in resolved:
            return [resolved["const"]]
        return [False, True] if resolved.get("type") == "boolean" else as_list(resolved.get("enum"))

    def _resolve(self, schema: Any) -> Schema:
        """Follow references within the document, as far as they lead."""
        resolved = as_dict(schema)
        for _ in range(_MAX_REFERENCE_HOPS):
            reference = resolved.get("$ref")
            if not isinstance(reference, str) or not reference.startswith("#"):
                break
            resolved = referent(self._root, reference)
        return resolved


def _parts_of(given: Any) -> Iterator[Schema]:
    """Yield a schema and all those within it."""
    if isinstance(given, dict):
        yield given
        named = [list(as_dict(given.get(keyword)).values()) for keyword in _NAMED_SCHEMA_KEYWORDS]
        given = [*map(given.get, _SCHEMA_KEYWORDS), *named]
    for each in as_list(given):
        yield from _parts_of(each)


def _require_too(schema: Schema, condition: Schema) -> None:
    if condition.keys() & schema.keys():
        schema["allOf"] = [*as_list(schema.get("allOf")), condition]
    else:
        schema |= condition


def _have_distinct_types(schemas: list[Schema]) -> bool:
    types = [schema.get("type") for schema in schemas]
    names = ["number" if name == "integer" else name for name in types if isinstance(name, str)]
    return len(set(names)) == len(schemas)


def _uuid_pattern(format_name: Any) -> str | None:
    found = re.fullmatch("uuid([1-8]?)", str(format_name))
    if not found:
        return None
    version = found[1] or "[1-8]"
    return f"^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{version}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
