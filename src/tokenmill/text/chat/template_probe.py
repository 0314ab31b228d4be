"""Finds out what a chat template can read, by rendering small conversations and looking for their texts."""

import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from tokenmill.text.chat.messages import IMAGE_PART, CallForm, Turn, for_template

Finding = TypeVar("Finding")
Render = Callable[[list[dict[str, Any]]], str | None]  # None if the template refuses the messages

_SOUGHT = "soughttext"
_OTHER = "othertext"
_ARGUMENT = "soughtargument"
_NO_ROLE = "norole"
_CALL_ID = "a1b2c3d4e"  # Mistral's templates want nine letters and digits
_CALL = {"id": _CALL_ID, "type": "function", "function": {"name": "probe", "arguments": {"key": _ARGUMENT}}}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
TOOL = {"type": "function", "function": {"name": "probe", "description": "A tool.", "parameters": _PARAMETERS}}

_QUESTION = {"role": "user", "content": ["Question"]}
_ANSWER = {"role": "assistant", "content": ["Answer"]}
_CALLING = {"role": "assistant", "content": [""], "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": ["Result"], "tool_call_id": _CALL_ID, "name": "probe"}
_MAX_FINDINGS = 64  # roles are the caller's text


class _ContentForm(NamedTuple):
    as_parts: bool
    is_dropped: bool = False  # in every form
    is_guess: bool = False  # the template refused every probe
    reads_one_part: bool = False


class TemplateProbe:
    """`findings` outlive the probe, so each question is put to a template only once."""

    def __init__(self, render: Render, content_format: str, findings: dict[Hashable, Any]) -> None:
        self._render = render
        self._forms = {"auto": (False, True), "string": (False,), "openai": (True,)}[content_format]
        self._findings = findings

    def write(self, turn: Turn, guesses_parts: bool = False, needs_parts: bool = False) -> dict[str, Any]:
        call_form = self._call_form() if "tool_calls" in turn else CallForm()
        form = _ContentForm(as_parts=True) if needs_parts else self._content_form(turn["role"])
        if form.reads_one_part:
            turn = turn | {"content": ["\n".join(turn["content"])]}
        return for_template(turn, form.as_parts or (guesses_parts and form.is_guess), call_form)

    def drops(self, role: str) -> bool:
        """Whether it leaves out the text of this role without a word."""
        return self._content_form(role).is_dropped

    def may_want_parts(self, role: str) -> bool:
        """Whether only the real conversation can show which form this role's content must have."""
        return len(self._forms) > 1 and self._content_form(role).is_guess

    def knows_role(self, role: str) -> bool:
        """Whether it treats the role as its own, and not as any name that it might be given."""

        def find() -> bool:
            known = self._render_turns([_turn(role), _QUESTION]) or ""
            unknown = self._render_turns([_turn(_NO_ROLE), _QUESTION]) or ""
            return _SOUGHT in known and known != unknown.replace(_NO_ROLE, role.lower())

        return self._remember(("knows", role), find)

    def shows_after(self, role: str, is_leading: bool) -> bool:
        """Whether it shows both a system message and a later one of this role, next to it or after other turns."""

        def find() -> bool:
            between = [] if is_leading else [_QUESTION, _ANSWER]
            text = self._render_turns([_turn("system", _OTHER), *between, _turn(role), _QUESTION]) or ""
            return _SOUGHT in text and _OTHER in text

        return self._remember(("after", role, is_leading), find)

    def shows_images(self, role: str, marker: str) -> bool:
        """Whether it writes the marker once for an image part of this role, and keeps the texts around it."""

        def find() -> bool:
            message = for_template(_turn(role) | {"content": [_SOUGHT, _OTHER]}, True, CallForm())
            message["content"].insert(1, IMAGE_PART)
            before, after = _settings_for(role)[0]
            text = self._render_lower([*map(self.write, before), message, *map(self.write, after)]) or ""
            return text.count(marker.lower()) == 1 and _SOUGHT in text and _OTHER in text

        return True in self._forms and self._remember(("images", role), find)

    def needs_calls_apart(self) -> bool:
        """Whether it shows a message's text and calls, both before their result, only if they are two messages."""

        def shows_both(*turns: Turn) -> bool:
            text = self._render_turns([_QUESTION, *turns, _turn("tool", _OTHER)]) or ""
            before_result = text.partition(_OTHER)[0]
            return _SOUGHT in before_result and _ARGUMENT in before_result

        def find() -> bool:
            return not shows_both(_CALLING | _turn("assistant")) and shows_both(_turn("assistant"), _CALLING)

        return self._remember("calls apart", find)

    def _content_form(self, role: str) -> _ContentForm:
        def find() -> _ContentForm:
            rendered_forms = []
            for as_parts in self._forms:
                for before, after in _settings_for(role):
                    sought = for_template(_turn(role) | {"content": [_SOUGHT, _OTHER]}, as_parts, CallForm())
                    text = self._render_lower([*map(self.write, before), sought, *map(self.write, after)])
                    if text is not None:
                        rendered_forms.append(as_parts)
                        if _SOUGHT in text:
                            return _ContentForm(as_parts, reads_one_part=_OTHER not in text)
            if rendered_forms:
                return _ContentForm(rendered_forms[0], is_dropped=True)
            guess = self._forms[0] if role == "user" else self._content_form("user").as_parts
            return _ContentForm(guess, is_guess=True)

        return self._remember(("content", role), find)

    def _call_form(self) -> CallForm:
        def find() -> CallForm:
            as_parts = self._content_form("assistant").as_parts
            forms = itertools.starmap(CallForm, itertools.product((False, True), repeat=2))
            for form in forms:
                text = self._render_lower([self.write(_QUESTION), for_template(_CALLING, as_parts, form)]) or ""
                is_python = "{'key':" in text  # the template wrote out a dict, where it expected JSON text
                if _ARGUMENT in text and not is_python:
                    return form
            return CallForm()

        return self._remember("calls", find)

    def _render_turns(self, turns: list[Turn]) -> str | None:
        return self._render_lower([self.write(turn) for turn in turns])

    def _render_lower(self, messages: list[dict[str, Any]]) -> str | None:
        text = self._render(messages)
        return None if text is None else text.lower()

    def _remember(self, question: Hashable, find: Callable[[], Finding]) -> Finding:
        if question in self._findings:
            return self._findings[question]
        finding = find()
        if len(self._findings) < _MAX_FINDINGS:
            self._findings[question] = finding
        return finding


def _turn(role: str, text: str = _SOUGHT) -> Turn:
    return (_RESULT if role == "tool" else {"role": role}) | {"content": [text]}


def _settings_for(role: str) -> list[tuple[list[Turn], list[Turn]]]:
    """Return the turns that may stand before and after one of this role."""
    if role == "user":
        return [([], [])]
    if role == "assistant":
        return [([_QUESTION], [_QUESTION]), ([_QUESTION], [])]
    if role == "tool":
        return [([_QUESTION, _CALLING], [])]
    return [([], [_QUESTION]), ([_QUESTION], []), ([], [])]
