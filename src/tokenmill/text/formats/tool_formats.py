"""How each family of models writes its tool calls."""

# ruff: noqa: RUF001

from dataclasses import dataclass, replace

from tokenmill.text.formats.layouts import (
    LABEL,
    QUOTED_LABEL,
    CallId,
    ElementArguments,
    Fixed,
    GemmaArguments,
    Layout,
    Lenient,
    Piece,
    Slot,
    TaggedArguments,
)

NAME = Slot.NAME
JSON_CALL = Slot.JSON_CALL
ARGUMENTS = Slot.JSON_ARGUMENTS


@dataclass(frozen=True)
class OnlyArguments:
    """The whole reply is the arguments of this tool."""

    name: str


@dataclass(frozen=True)
class ToolFormat:
    layouts: tuple[Layout, ...] = ()
    start_markers: tuple[str, ...] = ()
    other_markers: tuple[str, ...] = ()  # whatever else a tokenizer may have as a token
    may_start_bare: bool = False  # calls that begin the reply need no start marker
    forced_form: Layout | OnlyArguments | None = None  # of those calls instead, if a tool_choice forces them
    is_bound: bool = False  # a grammar vouches for the calls
    is_reserved: bool = False  # only tokens count as its markers, so a grammar can rule out calls that are not wanted

    @property
    def markers(self) -> tuple[str, ...]:
        """The strings that must survive detokenizing, even if they are special tokens."""
        return self.start_markers + self.other_markers

    def under_grammar(self) -> "ToolFormat":
        return replace(self, is_bound=True)


def _between(start: str, end: str, layout: Layout, *other_markers: str) -> ToolFormat:
    """Return the format that has this layout between two markers."""
    closed = replace(layout, closing=(*layout.closing, end))
    return ToolFormat((closed,), start_markers=(start,), other_markers=(end, *other_markers))


def _list_of(*call: Piece) -> Layout:
    return Layout(call, opening=(" ", "[", " "), between=(",", " "), closing=(" ", "]"))


def _lines_of(*call: Piece) -> Layout:
    return Layout(call, opening=("\n",), between=("\n",), closing=("\n",))


# Formats in which a call is a JSON object.

_OBJECT = Layout((JSON_CALL,), opening=("\n",), closing=("\n",))
_ARRAY = _list_of(JSON_CALL)
_LOOSE_ARRAY = Layout((JSON_CALL,), opening=(" ", Lenient("[")), between=(",", " "), closing=("]",))
_HERMES = _between("<tool_call>", "</tool_call>", _OBJECT)
_LLAMA_LAYOUT = Layout((JSON_CALL,), between=(";", " "), arguments_key="parameters", needs_known_name=True)
_LLAMA = ToolFormat(
    layouts=(replace(_LLAMA_LAYOUT, closing=("<|python_end|>",)), _LLAMA_LAYOUT),
    start_markers=("<|python_tag|>", "<|python_start|>"),
    other_markers=("<|python_end|>",),
    may_start_bare=True,
)
_INTERNLM = _between("<|action_start|>", "<|action_end|>", replace(_OBJECT, opening=("<|plugin|>", "\n")), "<|plugin|>")
_FENCE: Fixed = Lenient("", ("```json", "```"))
_XLAM_LAYOUT = replace(_ARRAY, opening=(_FENCE, "[", " "), needs_known_name=True)
_XLAM = ToolFormat(
    layouts=(replace(_XLAM_LAYOUT, closing=(" ", "]", Lenient("", ("```",)), "</tool_call>")), _XLAM_LAYOUT),
    start_markers=("[TOOL_CALLS]", "<tool_call>"),
    other_markers=("</tool_call>",),
    may_start_bare=True,
)
# The model's own way has two markers. Prompts that ask for functools[...] are common too.
_PHI = ToolFormat(
    layouts=(replace(_ARRAY, closing=(" ", "]", "<|/tool_call|>")), replace(_ARRAY, opening=(" ",))),
    start_markers=("functools[", "<|tool_call|>"),
    other_markers=("<|/tool_call|>",),
)
_GIGACHAT = ToolFormat((_OBJECT,), ("<|function_call|>", "function call<|role_sep|>"), ("<|role_sep|>",))

# Formats in which a name is followed by arguments in JSON.

_MISTRAL = ToolFormat(
    layouts=(_LOOSE_ARRAY, Layout((NAME, CallId("[CALL_ID]", is_usual=False), Lenient("[ARGS]"), ARGUMENTS))),
    start_markers=("[TOOL_CALLS]",),
    other_markers=("[ARGS]", "[CALL_ID]"),
)
DEEPSEEK_CALLS = "<｜tool▁calls▁begin｜>"
_DEEPSEEK_SEPARATOR = "<｜tool▁sep｜>"


def _deepseek(*inner: Piece) -> ToolFormat:
    start = "<｜tool▁call▁begin｜>"
    end = "<｜tool▁call▁end｜>"
    layout = Layout((start, *inner, end), between=("\n",))
    return _between(DEEPSEEK_CALLS, "<｜tool▁calls▁end｜>", layout, start, end, _DEEPSEEK_SEPARATOR)


_DEEPSEEK_V3 = _deepseek("function", _DEEPSEEK_SEPARATOR, NAME, Lenient("\n```json\n", ("```", "")), ARGUMENTS, "\n```")
KIMI_CALL = "<|tool_call_begin|>"
_KIMI_ARGUMENTS = "<|tool_call_argument_begin|>"
_KIMI_CALL_END = "<|tool_call_end|>"
_KIMI_LAYOUT = _lines_of(
    KIMI_CALL, " ", Lenient("functions."), NAME, CallId(":"), " ", _KIMI_ARGUMENTS, " ", ARGUMENTS, " ", _KIMI_CALL_END
)
_KIMI = _between(
    "<|tool_calls_section_begin|>",
    "<|tool_calls_section_end|>",
    replace(_KIMI_LAYOUT, name_character=r"[\w./-]"),
    KIMI_CALL,
    _KIMI_ARGUMENTS,
    _KIMI_CALL_END,
)
_APERTUS = _between("<|tools_prefix|>", "<|tools_suffix|>", _list_of("{", '"', NAME, '":', " ", ARGUMENTS, "}"))
_COHERE_LAYOUT = _list_of(
    *("{", '"tool_call_id":', " ", CallId('"'), '",', " "),
    *('"tool_name":', " ", '"', NAME, '",', " "),
    *('"parameters":', " ", ARGUMENTS, "}"),
)
_COHERE_LAYOUT = replace(_COHERE_LAYOUT, opening=("[", " ", " ", " "), between=(",", " ", " ", " "))  # it indents
_COHERE = _between("<|START_ACTION|>", "<|END_ACTION|>", _COHERE_LAYOUT)


def _plamo() -> ToolFormat:
    def begin(part: str) -> str:
        return f"<|plamo:begin_tool_{part}:plamo|>"

    def end(part: str) -> str:
        return f"<|plamo:end_tool_{part}:plamo|>"

    name = (begin("name"), NAME, end("name"))
    arguments = (begin("arguments"), "<|plamo:constrain|>", "json", "<|plamo:msg|>", ARGUMENTS, end("arguments"))
    layout = _lines_of(begin("request"), *name, *arguments, end("request"))
    markers = [piece for piece in layout.call if isinstance(piece, str) and piece.startswith("<")]
    return _between(begin("requests"), end("requests"), layout, *markers)


# Formats in which each argument has tags of its own.


def _functions(block: str, padding: str = "\n") -> ToolFormat:
    arguments = TaggedArguments("<parameter=", ">", "</parameter>", padding=padding)
    layout = replace(_OBJECT, call=("<function=", NAME, ">", "\n", arguments, "</function>"), name_character=LABEL)
    return _between(f"<{block}>", f"</{block}>", layout)


def _invoke(prefix: str = "", arguments: TaggedArguments | None = None) -> Layout:
    arguments = arguments or TaggedArguments(f'<{prefix}parameter name="', '">', f"</{prefix}parameter>")
    layout = _lines_of(f'<{prefix}invoke name="', NAME, '">', "\n", arguments, f"</{prefix}invoke>")
    return replace(layout, name_character=QUOTED_LABEL)


def _dsml(block: str, space: str = "") -> ToolFormat:
    token = "｜DSML｜"
    prefix = token + space
    arguments = TaggedArguments(
        key_start=f'<{prefix}parameter name="',
        key_end='"',
        value_start='string="true">',
        json_start='string="false">',
        value_end=f"</{prefix}parameter>",
    )
    return _between(f"<{prefix}{block}>", f"</{prefix}{block}>", _invoke(prefix, arguments), token)


def _step3() -> ToolFormat:
    markers = start, separator, end = ("<｜tool_call_begin｜>", "<｜tool_sep｜>", "<｜tool_call_end｜>")
    invoke = _invoke("steptml:")
    layout = replace(invoke, call=(start, Lenient("function"), Lenient(separator), *invoke.call, end))
    return _between("<｜tool_calls_begin｜>", "<｜tool_calls_end｜>", layout, *markers)


_ARG_TAGS = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
_ARG_PAIRS = TaggedArguments("<arg_key>", "</arg_key>", value_start="<arg_value>", value_end="</arg_value>")
_GLM = _between("<tool_call>", "</tool_call>", Layout((NAME, "\n", _ARG_PAIRS)), *_ARG_TAGS)
_QWEN_XML = _functions("tool_call")


def _hunyuan(*after_name: str) -> ToolFormat:
    layout = _lines_of("<tool_call>", NAME, *after_name, "\n", _ARG_PAIRS, "</tool_call>")
    return _between("<tool_calls>", "</tool_calls>", layout, "<tool_call>", "</tool_call>", *after_name, *_ARG_TAGS)


def _k2_horizon() -> ToolFormat:
    """One layout covers the three forms that the chat template can ask for: json, xml and xml_typed."""
    parts = ("tool_call", "arg_key", "arg_type", "arg_value")
    call, key, kind, value = [(f"<ifm|{part}>", f"</ifm|{part}>") for part in parts]
    arguments = TaggedArguments(*key, value_start=value[0], value_end=value[1], type_tags=kind)
    layout = replace(_lines_of(call[0], NAME, "\n", arguments, call[1]), may_be_json=True)
    return _between("<ifm|tool_calls>", "</ifm|tool_calls>", layout, *call, *key, *kind, *value)


MINIMAX_NAMESPACE = "]<]minimax[>["


def _minimax_m3() -> ToolFormat:
    namespace = MINIMAX_NAMESPACE
    name = (f"{namespace}<invoke name=", Lenient('"', ("'", "")), NAME, Lenient('">', ("'>", ">")))
    layout = _lines_of(*name, "\n", ElementArguments(namespace), f"{namespace}</invoke>")
    layout = replace(layout, name_character=r"""[^<>\n"']""")
    block = start, end = ("<tool_call>", "</tool_call>")
    return _between(namespace + start, namespace + end, layout, namespace, *block)


# Formats in Python's notation, and in Gemma's.

_PYTHON_CALL = (NAME, "(", Slot.PYTHON_ARGUMENTS, ")")
_PYTHON_LIST = Layout(_PYTHON_CALL, opening=("[",), between=(",", " "), closing=("]",))
_BARE_PYTHON_LIST = replace(_PYTHON_LIST, needs_known_name=True)
_PYTHONIC = replace(_LLAMA, layouts=(replace(_BARE_PYTHON_LIST, closing=("]", "<|python_end|>")), _BARE_PYTHON_LIST))


def _gemma(start: str, end: str, quote: str) -> ToolFormat:
    return _between(start, end, Layout(("call:", NAME, GemmaArguments(quote)), name_character=r"[^{<\n]"), quote)


# In these two, the parser of the whole reply sees to the calls as well.
HARMONY_PARSER = "openai"
RESPONSE_TEMPLATE_PARSER = "hf"

# The keys are vLLM's names for --tool-call-parser.
TOOL_FORMATS: dict[str, ToolFormat] = {
    **dict.fromkeys(("hermes", "qwen3_json", "granite4", "ernie45", "ripple"), _HERMES),
    **dict.fromkeys(("llama3_json", "llama4_json"), _LLAMA),
    "longcat": _between("<longcat_tool_call>", "</longcat_tool_call>", _OBJECT),
    "internlm": _INTERNLM,
    "granite": ToolFormat((_ARRAY,), start_markers=("<|tool_call|>", "<tool_call>")),
    "granite-20b-fc": ToolFormat((_OBJECT,), start_markers=("<function_call>",)),
    "hunyuan_a13b": _between("<tool_calls>", "</tool_calls>", _ARRAY),
    "xlam": _XLAM,
    "phi4_mini_json": _PHI,
    "gigachat3": _GIGACHAT,
    "mistral": _MISTRAL,
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v31": _deepseek(NAME, Lenient(_DEEPSEEK_SEPARATOR), ARGUMENTS),
    "kimi_k2": _KIMI,
    "apertus": _APERTUS,
    **dict.fromkeys(("cohere_command3", "cohere_command4"), _COHERE),
    "plamo3": _plamo(),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml", "granite_toolcall_parser", "step3p5", "step5"), _QWEN_XML),
    "mimo": _functions("tool_call", padding=""),
    "seed_oss": _functions("seed:tool_call"),
    **dict.fromkeys(("zaya", "zaya_xml"), _functions("zyphra_tool_call")),
    **dict.fromkeys(("glm45", "glm47", "ling3", "poolside_v1"), _GLM),
    "hy_v3": _hunyuan("<tool_sep>"),
    "hy_v4": _hunyuan(),
    "k2_horizon": _k2_horizon(),
    "minimax_m2": _between("<minimax:tool_call>", "</minimax:tool_call>", _invoke()),
    "minimax_m3": _minimax_m3(),
    "dots": _between("<dots_function_call>", "</dots_function_call>", _invoke()),
    "step3": _step3(),
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "deepseek_v41": _dsml("calls", space=" "),
    **dict.fromkeys(("pythonic", "llama4_pythonic"), _PYTHONIC),
    "lfm2": _between("<|tool_call_start|>", "<|tool_call_end|>", _PYTHON_LIST),
    "olmo3": _between("<function_calls>", "</function_calls>", _lines_of(*_PYTHON_CALL)),
    "gemma4": replace(_gemma("<|tool_call>", "<tool_call|>", '<|"|>'), is_reserved=True),
    "functiongemma": _gemma("<start_function_call>", "<end_function_call>", "<escape>"),
    HARMONY_PARSER: ToolFormat(is_reserved=True),
    RESPONSE_TEMPLATE_PARSER: ToolFormat(),
}

# For tool_choice="required", where a grammar makes the reply an array of calls.
REQUIRED = ToolFormat(may_start_bare=True, forced_form=_LOOSE_ARRAY)


def named(name: str) -> ToolFormat:
    """Return the format for a named tool_choice, where the whole reply is that function's arguments."""
    return ToolFormat(may_start_bare=True, forced_form=OnlyArguments(name))
