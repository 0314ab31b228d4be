"""Renders a conversation through a chat template, so that the text of every message reaches the prompt."""

import contextlib
import functools
import json
import os
import secrets
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tokenmill.core.checks import refuse
from tokenmill.core.errors import InvalidRequestError
from tokenmill.text.chat import gemma, harmony, template_probe, template_renderer
from tokenmill.text.chat.escaping import Escaper
from tokenmill.text.chat.kimi import with_kimi_call_ids
from tokenmill.text.chat.messages import SYSTEM_ROLES, ImageMarkup, Message, Placeholders, Turn, read_turns
from tokenmill.text.chat.template_probe import TemplateProbe
from tokenmill.text.formats.reasoning import GEMMA_THOUGHT
from tokenmill.text.formats.reply_formats import HARMONY, ReplyFormat
from tokenmill.text.formats.tool_formats import KIMI_CALL
from tokenmill.text.helper_processes import HelperLostError, HelperProcesses
from tokenmill.text.tokens.tokenizer import Tokenizer

_MAX_ROLES = 16
_MAX_ROLE_CHARACTERS = 256
_TEXT_OPTIONS = ("tools", "documents")  # like messages, these may hold what a stranger wrote


Write = Callable[[list[Turn], bool], str]  # the flag asks for parts, where the probe could not tell


@dataclass(frozen=True)
class Rendering:
    template: str | None  # None stands for the model's own
    options: dict[str, Any]  # those of transformers' apply_chat_template
    content_format: str = "auto"
    is_trusted: bool = True  # otherwise it runs in a helper process, within limits


class Rendered(NamedTuple):
    pieces: list[Any]  # text, with the data of each prompt_embeds part, or a seam, between two pieces of it
    images: list[Any]  # the source of each, in the order of their placeholders in the text


class _TemplateError(Exception):
    pass


def check_content_format(name: str) -> None:
    if name not in ("auto", "string", "openai"):
        raise refuse("chat_template_content_format", "auto, string or openai", name)


def read_chat_template(template_or_path: str | os.PathLike[str] | None) -> str | None:
    """Return a template given as Jinja text, or as the path of a file."""
    if template_or_path is None or (isinstance(template_or_path, str) and "{" in template_or_path):
        return template_or_path
    try:
        return Path(template_or_path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        message = f"chat_template is neither Jinja text nor a readable UTF-8 file: {error}"
        raise InvalidRequestError(message, "chat_template") from error


class ChatTemplates:
    """Any number of threads may render at once."""

    def __init__(
        self, tokenizer: Tokenizer, reply_format: ReplyFormat | None = None, takes_images: bool = False
    ) -> None:
        self._takes_images = takes_images
        self._hf = tokenizer.hf
        self._reply_format = reply_format
        self._escaper = Escaper.of_all_special_tokens(tokenizer) if reply_format and reply_format.is_reserved else None
        # gpt-oss's template only approximates the format. That of a model derived from it may differ on purpose.
        own_template = self._hf.chat_template
        is_original = not own_template or harmony.IDENTITY in str(own_template)
        self._writes_harmony = reply_format is HARMONY and is_original
        self._renderers = HelperProcesses(template_renderer.__file__)
        self._findings_about = functools.lru_cache(maxsize=64)(_no_findings)

    def render(
        self, messages: Sequence[Message], rendering: Rendering, get_markup: Callable[[], ImageMarkup] | None = None
    ) -> Rendered:
        """`get_markup` is called only if there are images, and may refuse them."""
        options = rendering.options
        writes_harmony = self._writes_harmony and rendering.template is None
        if rendering.template is None and not self._hf.chat_template and not writes_harmony:
            raise InvalidRequestError("This model has no chat template. Give one, or send plain prompts.", "messages")
        if options.get("continue_final_message") and options.get("add_generation_prompt"):
            message = "continue_final_message needs add_generation_prompt=False."
            raise InvalidRequestError(message, "continue_final_message")
        placeholders = Placeholders(self._takes_images)
        turns = read_turns(messages, placeholders)
        markup = get_markup() if placeholders.images and get_markup else None
        escaper = self._escaper or (Escaper(markup.tokens) if markup else None)

        def escape(value: Any, kept: tuple[str, ...] = ()) -> Any:
            return escaper.escape(value, placeholders.add_seam, kept) if escaper else value

        try:
            if writes_harmony:
                text = harmony.write_prompt(turns, options, escape)
            else:
                _check_roles(turns)
                probe = self._probe(rendering)
                turns = _with_calls_apart(_with_system_messages_placed(turns, probe), probe)
                lay_out = functools.partial(_lay_out, probe=probe, placeholders=placeholders, markup=markup)
                text = self._write_with_template(turns, rendering, probe, lay_out, escape)
        except RecursionError:
            message = "The messages or tools are nested too deeply. Flatten them."
            raise InvalidRequestError(message, "messages") from None
        if markup:
            text = placeholders.with_images_spelt(text, markup.placeholder)
        return Rendered(placeholders.split(text), placeholders.images_in(turns))

    def close(self) -> None:
        self._renderers.close()

    def _write_with_template(
        self,
        turns: list[Turn],
        rendering: Rendering,
        probe: TemplateProbe,
        lay_out: Callable[[Turn, bool], dict[str, Any]],
        escape: Callable[..., Any],
    ) -> str:
        if self._reply_format is HARMONY:
            turns = [harmony.with_thinking(turn) for turn in turns]
        if KIMI_CALL in str(rendering.template or self._hf.chat_template):
            turns = with_kimi_call_ids(turns)
        is_gemma = self._reply_format is GEMMA_THOUGHT
        if is_gemma and rendering.template is None:
            gemma.check_results_follow_calls(turns)
        options = {name: escape(value) if name in _TEXT_OPTIONS else value for name, value in rendering.options.items()}

        def write_message(turn: Turn, guesses_parts: bool) -> dict[str, Any]:
            message = lay_out(turn, guesses_parts)
            kept = gemma.meant_tokens(turn) if is_gemma else ()
            return {key: escape(value, kept=kept if key == "content" else ()) for key, value in message.items()}

        def write(turns: list[Turn], guesses_parts: bool) -> str:
            return self._apply([write_message(turn, guesses_parts) for turn in turns], rendering, options)

        try:
            text, lost_roles = _write_fullest(turns, write, probe)
        except _TemplateError as error:
            raise InvalidRequestError(f"The chat template refused the messages: {error}", "messages") from error
        if role := next(filter(probe.drops, lost_roles), None):
            is_auto = rendering.content_format == "auto"
            fix = "Use another role or template" if is_auto else "Set its content format to auto"
            raise InvalidRequestError(f"The chat template leaves out the text of {role!r} messages. {fix}.", "messages")
        return text

    def _probe(self, rendering: Rendering) -> TemplateProbe:
        has_tools = bool(rendering.options.get("tools"))
        options = rendering.options | {"add_generation_prompt": False, "continue_final_message": False}
        options["tools"] = [template_probe.TOOL] if has_tools else None

        def render(conversation: list[dict[str, Any]]) -> str | None:
            try:
                return self._apply(conversation, rendering, options)
            except _TemplateError:
                return None

        source = str(rendering.template or self._hf.chat_template)
        key = (source, rendering.content_format, has_tools, hash(frozenset(options)))
        return TemplateProbe(render, rendering.content_format, self._findings_about(key))

    def _apply(self, conversation: list[dict[str, Any]], rendering: Rendering, options: dict[str, Any]) -> str:
        if not rendering.is_trusted:
            return self._apply_in_helper([conversation, rendering.template, self._hf.special_tokens_map | options])
        try:
            return template_renderer.apply_template(self._hf, conversation, rendering.template, options)
        except Exception as error:
            raise _TemplateError(str(error)) from error

    def _apply_in_helper(self, question: list[Any]) -> str:
        try:
            answer = self._renderers.ask(json.dumps(question))
        except HelperLostError as lost:
            is_slow = lost.ran_out_of_time
            answer = {"excess": f"takes over {template_renderer.TIME_LIMIT_S} s" if is_slow else "crashes its process"}
        if "excess" in answer:
            raise InvalidRequestError(f"The request's chat_template {answer['excess']}. Simplify it.", "chat_template")
        if "error" in answer:
            raise _TemplateError(answer["error"])
        return answer["text"]


def _no_findings(key: Hashable) -> dict[Hashable, Any]:
    return {}


def _lay_out(
    turn: Turn, guesses_parts: bool, *, probe: TemplateProbe, placeholders: Placeholders, markup: ImageMarkup | None
) -> dict[str, Any]:
    """Where the template would lose an image part, the image stays in the message's text."""
    if markup is None or not placeholders.has_image(turn) or not probe.shows_images(turn["role"], markup.tokens[0]):
        return probe.write(turn, guesses_parts)
    message = probe.write(turn, needs_parts=True)
    return message | {"content": placeholders.with_image_parts(message["content"])}


def _check_roles(turns: list[Turn]) -> None:
    """The template is probed for each role."""
    roles = {turn["role"] for turn in turns}
    if len(roles) > _MAX_ROLES or max(map(len, roles)) > _MAX_ROLE_CHARACTERS:
        raise refuse("messages", f"of at most {_MAX_ROLES} roles, of {_MAX_ROLE_CHARACTERS} characters each", roles)


def _with_system_messages_placed(turns: list[Turn], probe: TemplateProbe) -> list[Turn]:
    """A system message that the template would not show where it stands joins the one at the start."""
    placed: list[Turn] = []
    moved_texts = []
    is_leading = True
    for turn in turns:
        role = turn["role"]
        if role == "developer" and not probe.knows_role(role):
            role = "system"
        is_leading = is_leading and role in SYSTEM_ROLES
        if placed and role in SYSTEM_ROLES and not probe.shows_after(role, is_leading):
            moved_texts.append("\n".join(turn["content"]))
        else:
            placed.append(turn | {"role": role})
    if moved_texts:
        if placed[0]["role"] in SYSTEM_ROLES:
            moved_texts.insert(0, "\n".join(placed[0]["content"]))
        else:
            placed.insert(0, {"role": "system"})
        placed[0]["content"] = ["\n\n".join(moved_texts)]
    return placed


def _with_system_text_in_question(turns: list[Turn]) -> list[Turn]:
    system, *others = turns
    index = [turn["role"] for turn in others].index("user")
    text = "\n".join(system["content"]) + "\n\n" + "\n".join(others[index]["content"])
    others[index] = others[index] | {"content": [text]}
    return others


def _with_calls_apart(turns: list[Turn], probe: TemplateProbe) -> list[Turn]:
    parted = []
    for turn in turns:
        if "tool_calls" in turn and any(turn["content"]) and probe.needs_calls_apart():
            parted.append({key: value for key, value in turn.items() if key != "tool_calls"})
            parted.append({"role": turn["role"], "content": [""], "tool_calls": turn["tool_calls"]})
        else:
            parted.append(turn)
    return parted


def _write_fullest(turns: list[Turn], write: Write, probe: TemplateProbe) -> tuple[str, list[str]]:
    """Return the prompt that loses the least, and the roles whose text it still loses."""

    def attempt(turns: list[Turn], guesses_parts: bool) -> tuple[str, list[str]]:
        text = write(turns, guesses_parts)
        return text, _lost_roles(turns, text, lambda marked: write(marked, guesses_parts), probe)

    text, lost = attempt(turns, guesses_parts=False)
    if any(map(probe.may_want_parts, lost)):
        with contextlib.suppress(_TemplateError):
            other_text, other_lost = attempt(turns, guesses_parts=True)
            if len(other_lost) < len(lost):
                return other_text, other_lost
    # Some templates have no system message. Mistral's older ones show it only if the user has the last word.
    if "system" in lost and turns[0]["role"] == "system" and any(turn["role"] == "user" for turn in turns):
        return attempt(_with_system_text_in_question(turns), guesses_parts=False)
    return text, lost


def _lost_roles(turns: list[Turn], text: str, write: Callable[[list[Turn]], str], probe: TemplateProbe) -> list[str]:
    """A template may reword a text, and a short one may be in the prompt by chance. So doubts are settled by marks."""
    last_of_role = {turn["role"]: index for index, turn in enumerate(turns) if any(turn["content"])}
    marked = list(turns)
    marks = {}
    for role, index in last_of_role.items():
        *others, last = turns[index]["content"]
        if probe.drops(role) or probe.may_want_parts(role) or (role == "system" and last.strip() not in text):
            marks[role] = str(secrets.randbits(64))
            marked[index] = turns[index] | {"content": [*others, last + marks[role]]}
    marked_text = write(marked) if marks else ""
    return [role for role, mark in marks.items() if mark not in marked_text]
