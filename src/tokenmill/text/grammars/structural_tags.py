"""Turns a structural tag, which is XGrammar's description of a reply, into a grammar."""

import json
from typing import Any

from tokenmill.core.errors import InvalidRequestError
from tokenmill.text.grammars.argument_rules import literal
from tokenmill.text.grammars.spellings import Spellings
from tokenmill.text.tokens.tokenizer import Tokenizer

Format = dict[str, Any]
Part = tuple[str, str, Any]  # a name, a kind, and the constraint
# The texts of which one follows a format. There are none at the reply's end, and None says that something else follows.
Ends = list[str] | None

_MAX_DEPTH = 32
_MAX_REPEATS = 1024
_CONSTRAINTS = {  # by the format's type: the kind of constraint, the field that holds it, and that field's type
    "json_schema": ("json", "json_schema", dict | bool),
    "regex": ("regex", "pattern", str),
    "grammar": ("grammar", "grammar", str),
}
_MARKS = {"optional": "?", "star": "*", "plus": "+"}
_OTHER_TYPES = ("const_string", "any_text", "sequence", "or", "repeat", "tag", "triggered_tags", "tags_with_separator")


def tag_grammar(source: str, tokenizer: Tokenizer) -> tuple[str, list[Part]]:
    """Return a grammar in Lark, and the constraints that it refers to."""
    try:
        tag = json.loads(source)
    except (ValueError, RecursionError):
        raise _not_valid("it must be the JSON text of an object") from None
    writer = _Writer(Spellings(tokenizer.added_ids))
    start = writer.write(_format_of(tag), ends=[], depth=0)
    return "\n".join([f"start: {start}", *writer.rules]), writer.parts


def _format_of(tag: Any) -> Any:
    if not isinstance(tag, dict) or not tag.keys() & {"format", "structures"}:
        raise _not_valid("it needs either format, or structures and triggers")
    if "format" in tag:
        return tag["format"]
    tags = [
        each | {"content": {"type": "json_schema", "json_schema": each.get("schema") or {}}}
        for each in _list(tag, "structures", dict)
    ]
    return {"type": "triggered_tags", "tags": tags, "triggers": tag.get("triggers")}


class _Writer:
    """Free text has no end of its own, so each format is written together with the text that follows it."""

    def __init__(self, spellings: Spellings) -> None:
        self._spellings = spellings
        self.rules: list[str] = []
        self.parts: list[Part] = []

    def write(self, given: Any, ends: Ends, depth: int) -> str:
        if depth > _MAX_DEPTH:
            raise _not_valid("it is nested too deeply")
        kind = _field(given, "type", str)
        if kind == "any_text":
            return self._text_to_end(self._free_text(given), ends)
        if kind == "triggered_tags":
            return self._triggered_tags(given, ends, depth)
        if kind == "sequence":
            return self._sequence(_list(given, "elements", dict), ends, depth)
        if kind == "or":
            return self._rule(" | ".join(self.write(each, ends, depth + 1) for each in _list(given, "elements", dict)))
        return self._rule(f"{self._closed(kind, given, depth)} {self._any_of(ends)}")

    def _closed(self, kind: str, given: Format, depth: int) -> str:
        """Write a format that shows where it ends."""
        if kind == "const_string":
            return self._spellings.of(_field(given, "value", str))
        if kind == "tag":
            return self._tag(given, depth)
        if kind == "tags_with_separator":
            tag = self._rule(" | ".join(self._tag(each, depth) for each in _list(given, "tags", dict)))
            separator = self._spellings.of(_field(given, "separator", str))
            tags = tag if given.get("stop_after_first") else f"{tag} ({separator} {tag})*"
            return tags if given.get("at_least_one") else f"({tags})?"
        if kind in _MARKS or kind == "repeat":
            return self.write(given.get("content"), None, depth + 1) + (_MARKS.get(kind) or _counts(given))
        if kind not in _CONSTRAINTS:
            known = ", ".join([*_CONSTRAINTS, *_MARKS, *_OTHER_TYPES])
            raise _not_valid(f"the type {kind[:50]!r} is not supported. Use one of {known}")
        if given.get("style", "json") != "json":
            raise _not_valid("only the style json is supported. For arguments in a model's notation, use strict tools")
        constraint_kind, key, constraint_type = _CONSTRAINTS[kind]
        constraint = _field(given, key, constraint_type)
        name = f"tagged{len(self.parts)}"
        self.parts.append((name, constraint_kind, {} if constraint is True else constraint))
        return f"@{name}"

    def _tag(self, tag: Format, depth: int) -> str:
        return f"{self._spellings.of(_field(tag, 'begin', str))} {self._rest_of_tag(tag, depth)}"

    def _rest_of_tag(self, tag: Format, depth: int) -> str:
        ends = [tag["end"]] if isinstance(tag.get("end"), str) else _list(tag, "end", str)
        return self.write(tag.get("content"), ends if any(ends) else None, depth + 1)

    def _sequence(self, elements: list[Format], ends: Ends, depth: int) -> str:
        """Go from the last to the first, so that each element can take over the fixed text that follows it."""
        written = []
        for element in reversed(elements):
            kind = _field(element, "type", str)
            if kind == "const_string" and (text := _field(element, "value", str)):
                written.append(self._any_of(ends))
                ends = [text]
            elif kind == "tag" and (text := _field(element, "begin", str)):
                written += [self._any_of(ends), self._rest_of_tag(element, depth + 1)]
                ends = [text]
            else:
                written.append(self.write(element, ends, depth + 1))
                ends = None
        return self._rule(" ".join([self._any_of(ends), *reversed(written)]).strip())

    def _triggered_tags(self, given: Format, ends: Ends, depth: int) -> str:
        triggers = _list(given, "triggers", str)
        text = self._free_text(given)
        first_ways = []
        later_ways = []
        unused_triggers = set(triggers)
        for tag in _list(given, "tags", dict):
            begin = _field(tag, "begin", str)
            matching = [trigger for trigger in triggers if trigger and begin.startswith(trigger)]
            if len(matching) != 1:
                raise _not_valid(f"the tag that begins with {begin[:50]!r} must start with exactly one trigger")
            unused_triggers.discard(matching[0])
            rest = self._rest_of_tag(tag, depth)
            first_ways.append(f"{self._spellings.of(begin)} {rest}")
            later_ways.append(f"{self._text_through(text, begin, matching[0])} {rest}")
        if unused_triggers:
            raise _not_valid(f"no tag begins with the trigger {min(unused_triggers)[:50]!r}")
        first = self._rule(" | ".join(first_ways)) if given.get("at_least_one") else ""
        later = self._rule(" | ".join(later_ways))
        if not given.get("stop_after_first"):
            return self._rule(f"{first} {later}* {self._text_to_end(text, ends)}")
        if first:
            return self._rule(f"{first} {self._any_of(ends)}")
        return self._rule(f"{later} {self._any_of(ends)} | {self._text_to_end(text, ends)}")

    def _free_text(self, given: Format) -> str:
        excluded = _list(given, "excludes", str) if given.get("excludes") else []
        exclusion = f" & ~(/(?s:.*)/ ({' | '.join(map(literal, excluded))}) /(?s:.*)/)" if excluded else ""
        return self._named("TEXT", f"/(?s:.*)/{exclusion}")

    def _text_to_end(self, text: str, ends: Ends) -> str:
        if ends is None or not all(ends):
            raise _not_valid("free text must end the reply, or be followed by a const_string or a tag's begin or end")
        return self._rule(" | ".join(self._text_through(text, end, end) for end in ends) or text)

    def _text_through(self, text: str, fixed: str, trigger: str) -> str:
        """Write free text and then `fixed`, which must follow as soon as its start, the trigger, is there."""
        spelt = self._named("spelt", f"{text} {literal(trigger)}", attribute="[lazy]")
        ways = [f"{spelt} {self._spellings.of(fixed.removeprefix(trigger))}"]
        by_token = self._spellings.from_token(fixed)
        if by_token and len(by_token[0]) < len(trigger):
            head, rest = by_token
            ways.append(f"{self._named('TEXT', f'{text} {literal(head)}')} {rest}")
        return self._rule(" | ".join(ways))

    def _any_of(self, ends: Ends) -> str:
        return f"({' | '.join(map(self._spellings.of, ends))})" if ends else ""

    def _rule(self, body: str) -> str:
        return self._named("part", body)

    def _named(self, prefix: str, body: str, attribute: str = "") -> str:
        name = f"{prefix}{len(self.rules)}"
        self.rules.append(f"{name}{attribute}: {body}")
        return name


def _counts(repeat: Format) -> str:
    least = _field(repeat, "min", int)
    most = _field(repeat, "max", int)
    if not 0 <= least <= _MAX_REPEATS or not (most == -1 or max(least, 1) <= most <= _MAX_REPEATS):
        raise _not_valid(f"a repeat needs 0 <= min <= max <= {_MAX_REPEATS}, or a max of -1 for no limit")
    return f"{{{least:d},}}" if most == -1 else f"{{{least:d},{most:d}}}"


def _field(given: Any, key: str, kind: Any) -> Any:
    if not isinstance(given, dict):
        raise _not_valid("each format must be an object with a type")
    if not isinstance(given.get(key), kind):
        raise _not_valid(f"{key} is missing, or of the wrong type")
    return given[key]


def _list(given: Format, key: str, kind: type) -> list[Any]:
    items = _field(given, key, list)
    if not items or not all(isinstance(item, kind) for item in items):
        raise _not_valid(f"{key} must be a list of at least one {'string' if kind is str else 'object'}")
    return items


def _not_valid(reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"The structural_tag is not valid: {reason}.", "structural_tag")
