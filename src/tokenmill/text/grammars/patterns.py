"""Rewrites a schema's regular expression into ones that a grammar can follow, which cannot look ahead or behind."""

import itertools
import re

# An escape, a class, the opening of a group, a count, or any other character.
_TOKEN = re.compile(
    r"\\[pPux]\{[^}]*\}|\\.|\[\^?(?:\\.|[^\]\\])*\]|\(\?(?:<?[=!]|:|P?<\w+>)|\{\d+(?:, ?\d*)?\}|.", re.DOTALL
)
_LOOK_AROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_BOUNDARIES = (r"\b", r"\B")
_BACK_REFERENCE = re.compile(r"\\[1-9k]")
_LITERAL = re.compile(r"\\\W|[^\\^$.|?*+()\[\]{}]")
_ANY = "(?s:.)"
# What JavaScript and Python write in another way than the grammar's regular expressions.
_RESPELLINGS = {"{": r"\{", "[^]": _ANY, r"\Z": "$", r"\0": r"\x00", r"\<": "<", r"\>": ">"}
_RESPELLINGS_IN_CLASS = {"[": r"\[", r"\0": r"\x00", r"\<": "<", r"\>": ">"}
_MAX_PARTS = 16  # each one multiplies the states of the grammar's automaton


def enforceable_patterns(pattern: str) -> tuple[list[str], bool]:
    """Return patterns that a text must all match, and whether that says as much as the given one."""
    tokens = [_respelt(token) for token in _TOKEN.findall(pattern)]
    if any(_BACK_REFERENCE.fullmatch(token) for token in tokens):
        return [], False
    # A look-ahead at the very start is a second condition on the whole text.
    is_leading = tokens[:1] == ["^"] and not _has_alternatives(tokens)
    conditions: list[str] = []
    kept: list[str] = []
    is_exact = True
    remaining = iter(tokens)
    for token in remaining:
        if token in _LOOK_AROUNDS:
            inside = list(itertools.takewhile(_GroupEnd(), remaining))
            condition = _condition(token, inside) if is_leading and kept == ["^"] else None
            if condition and len(conditions) < _MAX_PARTS:
                conditions.append(condition)
            else:
                is_exact = False
        elif token in _BOUNDARIES:
            is_exact = False
        else:
            kept.append(token)
    return ["".join(kept), *conditions], is_exact


def _respelt(token: str) -> str:
    if token in _RESPELLINGS or not token.startswith("["):
        return _RESPELLINGS.get(token, token)
    return "[" + re.sub(r"\\.|\[(?!:)", lambda found: _RESPELLINGS_IN_CLASS.get(found[0], found[0]), token[1:])


class _GroupEnd:
    """Is false for the token that closes the group in which it starts."""

    def __init__(self) -> None:
        self._depth = 1

    def __call__(self, token: str) -> bool:
        self._depth += _change_of_depth(token)
        return self._depth > 0


def _change_of_depth(token: str) -> int:
    return (token.startswith("(") and token != _ANY) - (token == ")")


def _has_alternatives(tokens: list[str]) -> bool:
    depths = itertools.accumulate(map(_change_of_depth, tokens))
    return any(token == "|" and not depth for token, depth in zip(tokens, depths, strict=True))


def _condition(kind: str, tokens: list[str]) -> str | None:
    """Return a pattern for the texts that pass a look-ahead at their start, if it is of a known form."""
    if tokens[:1] == ["^"]:
        tokens = tokens[1:]
    if any(token in (*_LOOK_AROUNDS, *_BOUNDARIES, "^") for token in tokens):
        return None
    if kind == "(?=":
        return f"^(?:{''.join(tokens)})" if "$" not in tokens else _whole_text(tokens)
    if kind != "(?!":
        return None
    match tokens:
        case ["$"]:
            return _ANY
        case [first] if other := _other_than(first):
            return f"^(?:{other}{_ANY}*)?$"
        case [only, "*", "$"]:
            return _other_than(only)
        case [".", "*", banned] if other := _other_than(banned):
            return f"^{other}*$"
        case [".", "*", first, second] if first == second and (other := _other_than(first)):
            return f"^(?:{first}?{other})*{first}?$"
    return None


def _whole_text(tokens: list[str]) -> str | None:
    ends_once = tokens.index("$") == len(tokens) - 1 and not _has_alternatives(tokens)
    return "^" + "".join(tokens) if ends_once else None


def _other_than(token: str) -> str | None:
    """Return the class of the characters that a class or a literal does not match."""
    if token.startswith("[^"):
        return f"[{token[2:]}"
    if token.startswith("[") and len(token) > 1:
        return f"[^{token[1:]}"
    if token in (r"\s", r"\d", r"\w") or _LITERAL.fullmatch(token):
        return f"[^{token}]"
    return None
