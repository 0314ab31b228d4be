"""How each family of models writes its tool calls."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tokenmill.text.call_reader import CallReader
from tokenmill.text.cursor import Read
from tokenmill.text.gemma.reader import GEMMA_CALL, GEMMA_CALL_END, NAME_PREFIX, QUOTE, read_gemma_call
from tokenmill.text.parameter_reader import CALL, CALL_END, FUNCTION, FUNCTION_END, PARAMETER, read_functions

_DEEPSEEK_CALLS = "<｜tool▁calls▁begin｜>"  # noqa: RUF001
_DEEPSEEK_CALLS_END = "<｜tool▁calls▁end｜>"  # noqa: RUF001
_DEEPSEEK_CALL = "<｜tool▁call▁begin｜>"  # noqa: RUF001
_DEEPSEEK_CALL_END = "<｜tool▁call▁end｜>"  # noqa: RUF001
_DEEPSEEK_SEPARATOR = "<｜tool▁sep｜>"  # noqa: RUF001
_DEEPSEEK_OTHERS = (_DEEPSEEK_CALLS_END, _DEEPSEEK_CALL, _DEEPSEEK_CALL_END, _DEEPSEEK_SEPARATOR)
_SPARE_BRACES = re.compile(r"[\s}]*")


# In a layout, these stand for the parts of a call. Whitespace stands for a little of it, or none.
NAME = "NAME"
ARGUMENTS = "ARGUMENTS"
PARAMETERS = "PARAMETERS"  # the arguments as bare text, each in tags of its own
GEMMA_ARGUMENTS = "GEMMA_ARGUMENTS"  # an object with bare keys and unescaped strings
JSON_CALL = "JSON_CALL"  # an object with the name and the arguments


@dataclass(frozen=True)
class Layout:
    """How the calls after a start marker are written, for a grammar to enforce."""

    call: tuple[str, ...]
    opening: tuple[str, ...] = ()
    between: tuple[str, ...] | None = None  # without it, each call has a start marker of its own
    closing: tuple[str, ...] = ()
    arguments_key: str = "arguments"


@dataclass(frozen=True)
class ToolFormat:
    read: Callable[[CallReader], Read[None]] | None  # reads the calls that follow a start marker
    layouts: tuple[Layout, ...] = ()
    start_markers: tuple[str, ...] = ()
    other_markers: tuple[str, ...] = ()
    may_start_bare: bool = False  # calls that begin the reply need no start marker
    read_bare: Callable[[CallReader], Read[None]] | None = None  # if those are written in another way
    read_bound: Callable[[CallReader], Read[None]] | None = None  # if a grammar allows another way
    is_reserved: bool = False  # only tokens count as its markers, so a grammar can rule out calls that are not wanted

    @property
    def markers(self) -> tuple[str, ...]:
        """The strings that must survive detokenizing, even if they are special tokens."""
        return self.start_markers + self.other_markers

    def under_grammar(self) -> "ToolFormat":
        return replace(self, read=self.read_bound or self.read)


def _hermes(calls: CallReader) -> Read[None]:
    if (yield from calls.json_call()):
        yield from calls.cursor.span(_SPARE_BRACES)  # small models miscount them
        yield from calls.drop("</tool_call>")


def _llama(calls: CallReader) -> Read[None]:
    while (yield from calls.json_call(known_only=True)):
        yield from calls.drop(";")
        yield from calls.drop("<|python_end|>")


def _array(calls: CallReader) -> Read[None]:
    yield from calls.cursor.take("[")
    while (yield from calls.json_call()):
        yield from calls.drop(",")
        if (yield from calls.drop("]")):
            return


def _mistral(calls: CallReader) -> Read[None]:
    name = yield from calls.word()
    if not name:  # older models write a JSON array
        yield from _array(calls)
        return
    if (yield from calls.cursor.take("[CALL_ID]")):
        yield from calls.word()
    yield from calls.arguments_of(name, "[ARGS]")


def _deepseek(calls: CallReader, fenced: bool) -> Read[None]:
    cursor = calls.cursor
    openers = ("```json", "```", _DEEPSEEK_CALL_END) if fenced else (_DEEPSEEK_SEPARATOR, _DEEPSEEK_CALL_END)
    while (yield from cursor.take(_DEEPSEEK_CALL)):
        if fenced:
            if not (yield from cursor.take("function")):
                return
            if not (yield from cursor.take(_DEEPSEEK_SEPARATOR)):
                return
        name = yield from calls.word()
        if not (yield from calls.arguments_of(name, *openers)):
            return
        if fenced:
            yield from calls.drop("```")
        yield from calls.drop(_DEEPSEEK_CALL_END)
        if (yield from calls.drop(_DEEPSEEK_CALLS_END)):
            return


def _deepseek_format(fenced: bool) -> ToolFormat:
    """V3 puts the arguments in a Markdown fence, and V3.1 does not."""
    read = partial(_deepseek, fenced=fenced)
    call: tuple[str, ...] = (NAME, _DEEPSEEK_SEPARATOR, ARGUMENTS)
    if fenced:
        call = ("function", _DEEPSEEK_SEPARATOR, NAME, "\n```json\n", ARGUMENTS, "\n```")
    layout = Layout((_DEEPSEEK_CALL, *call, _DEEPSEEK_CALL_END), between=("\n",), closing=(_DEEPSEEK_CALLS_END,))
    return ToolFormat(read, (layout,), start_markers=(_DEEPSEEK_CALLS,), other_markers=_DEEPSEEK_OTHERS)


_HERMES = ToolFormat(
    _hermes,
    layouts=(Layout((JSON_CALL,), opening=("\n",), closing=("\n", "</tool_call>")),),
    start_markers=("<tool_call>",),
    other_markers=("</tool_call>",),
)
_MISTRAL = ToolFormat(
    _mistral,
    layouts=(
        Layout((JSON_CALL,), opening=(" ", "["), between=(",", " "), closing=("]",)),
        Layout((NAME, "[ARGS]", ARGUMENTS)),
    ),
    start_markers=("[TOOL_CALLS]",),
    other_markers=("[ARGS]", "[CALL_ID]"),
)
_LLAMA_LAYOUT = Layout((JSON_CALL,), between=(";", " "), arguments_key="parameters")
_LLAMA = ToolFormat(
    _llama,
    layouts=(_LLAMA_LAYOUT, replace(_LLAMA_LAYOUT, closing=("<|python_end|>",))),
    start_markers=("<|python_tag|>", "<|python_start|>"),
    other_markers=("<|python_end|>",),
    may_start_bare=True,
)
_QWEN_XML = ToolFormat(
    read_functions,
    layouts=(Layout((FUNCTION, NAME, ">", "\n", PARAMETERS, FUNCTION_END), opening=("\n",), closing=("\n", CALL_END)),),
    start_markers=(CALL,),
    other_markers=(CALL_END,),
    read_bound=partial(read_functions, is_bound=True),
)
_GEMMA = ToolFormat(
    read_gemma_call,
    layouts=(Layout((NAME_PREFIX, NAME, GEMMA_ARGUMENTS), closing=(GEMMA_CALL_END,)),),
    start_markers=(GEMMA_CALL,),
    other_markers=(GEMMA_CALL_END, QUOTE),
    is_reserved=True,
)
# Here a call is a message like any other, so harmony's own parser and grammar see to it.
HARMONY_PARSER = "openai"
_HARMONY = ToolFormat(read=None, is_reserved=True)

# The keys are vLLM's names for --tool-call-parser.
TOOL_FORMATS: dict[str, ToolFormat] = {
    "hermes": _HERMES,
    "llama3_json": _LLAMA,
    "llama4_json": _LLAMA,
    "mistral": _MISTRAL,
    "deepseek_v3": _deepseek_format(fenced=True),
    "deepseek_v31": _deepseek_format(fenced=False),
    "qwen3_coder": _QWEN_XML,
    "qwen3_xml": _QWEN_XML,
    "gemma4": _GEMMA,
    HARMONY_PARSER: _HARMONY,
}

# For tool_choice="required", where a grammar makes the reply an array of calls.
REQUIRED = ToolFormat(_array, may_start_bare=True)


def named(name: str) -> ToolFormat:
    """Return the format for a named tool_choice, where the whole reply is that function's arguments."""

    def read(calls: CallReader) -> Read[None]:
        yield from calls.cursor.spaces()
        calls.open(name)
        yield from calls.cursor.until((), calls.add_arguments)
        calls.close()

    return ToolFormat(read, may_start_bare=True)


def detect_tool_format(chat_template: str) -> str | None:
    """Return the key in TOOL_FORMATS that a template's text implies, if there is one."""
    text = chat_template.replace('\\"', '"')
    if _DEEPSEEK_CALLS in text:
        return "deepseek_v3" if "```json" in text else "deepseek_v31"
    if GEMMA_CALL in text:
        return "gemma4"
    if "[TOOL_CALLS]" in text:
        return "mistral"
    if CALL in text and FUNCTION in text and PARAMETER in text:
        return "qwen3_coder"
    # GLM and others share Hermes' markers too, with other XML between them.
    if FUNCTION in text or "<arg_key>" in text or '"name":' not in text:
        return None
    if "<tool_call>" in text:
        return "hermes"
    if '"parameters":' in text and "<|start_header_id|>" in text:
        return "llama3_json"
    if '"parameters":' in text and "<|header_start|>" in text:
        return "llama4_json"
    return None
