"""Writes tool calls as each family of models does. Nothing here comes from the descriptions that are under test."""

import json


def _json(value, **options):
    return json.dumps(value, ensure_ascii=False, **options)


def _bare(value):
    return value if isinstance(value, str) else _json(value)


def _each(write, before="", between="", after=""):
    """`write` takes a call's index, name and arguments."""
    return lambda calls: before + between.join(write(index, *call) for index, call in enumerate(calls)) + after


def _objects(before="", after="", key="arguments"):
    return lambda index, name, arguments: before + _json({"name": name, key: arguments}) + after


def _named(pattern):
    return lambda index, name, arguments: pattern.format(index=index, name=name, arguments=_json(arguments))


def _tagged(call, parameter):
    def write(index, name, arguments):
        flags = {key: _json(isinstance(value, str)) for key, value in arguments.items()}
        tags = [
            parameter.format(key=key, value=_bare(value), flag=flags[key], type=_TYPES[type(value)])
            for key, value in arguments.items()
        ]
        return call.format(name=name, arguments="".join(tags))

    return write


def _python(index, name, arguments):
    def literal(value):
        return repr(value) if isinstance(value, bool | None) else _json(value)

    return f"{name}({', '.join(f'{key}={literal(value)}' for key, value in arguments.items())})"


def _gemma(start, end, quote):
    def literal(value):
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{literal(each)}" for key, each in sorted(value.items())) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(literal, value)) + "]"
        return quote + value + quote if isinstance(value, str) else _json(value)

    return _each(lambda index, name, arguments: f"{start}call:{name}{literal(arguments)}{end}")


def _functions(block, newline="\n"):
    call = f"<{block}>\n<function={{name}}>\n{{arguments}}</function>\n</{block}>"
    return _each(_tagged(call, f"<parameter={{key}}>{newline}{{value}}{newline}</parameter>\n"), between="\n")


def _invokes(block, prefix="", flag=""):
    call = f'<{prefix}invoke name="{{name}}">\n{{arguments}}</{prefix}invoke>\n'
    parameter = f'<{prefix}parameter name="{{key}}"{flag}>{{value}}</{prefix}parameter>\n'
    return _each(_tagged(call, parameter), f"<{prefix}{block}>\n", "", f"</{prefix}{block}>")


def _deepseek(call):
    write = _named(f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>")
    return _each(write, "<｜tool▁calls▁begin｜>", "\n", "<｜tool▁calls▁end｜>")


def _k2_horizon(write):
    return _each(write, "<ifm|tool_calls>\n", "\n", "\n</ifm|tool_calls>")


def _k2_horizon_tags(type_line=""):
    parameter = "<ifm|arg_key>{key}</ifm|arg_key>\n" + type_line + "<ifm|arg_value>{value}</ifm|arg_value>\n"
    return _k2_horizon(_tagged("<ifm|tool_call>{name}\n{arguments}</ifm|tool_call>", parameter))


def _elements(value):
    """MiniMax's template leaves out a null. It is written here, as a model must where its key is required."""
    if not isinstance(value, dict | list):
        return _bare(value)
    pairs = value.items() if isinstance(value, dict) else [("item", each) for each in value]
    return "".join(f"{_M3}<{key}>{_elements(each)}{_M3}</{key}>" for key, each in pairs)


def _m3_invoke(index, name, arguments):
    return f'{_M3}<invoke name="{name}">{_elements(arguments)}{_M3}</invoke>\n'


_M3 = "]<]minimax[>["
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object", type(None): "null"}
_TYPES[list] = "array[integer]"
_FLAG = ' string="{flag}"'
_PAIR = "<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"
_PAIR_LINES = "<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n"
_KIMI = "<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"
_COHERE = '    {{"tool_call_id": "{index}", "tool_name": "{name}", "parameters": {arguments}}}'
_PLAMO = (
    "<|plamo:begin_tool_request:plamo|><|plamo:begin_tool_name:plamo|>{name}<|plamo:end_tool_name:plamo|>"
    "<|plamo:begin_tool_arguments:plamo|><|plamo:constrain|>json<|plamo:msg|>{arguments}"
    "<|plamo:end_tool_arguments:plamo|><|plamo:end_tool_request:plamo|>"
)
_STEP3 = _tagged(
    '<｜tool_call_begin｜>function<｜tool_sep｜><steptml:invoke name="{name}">{arguments}'
    "</steptml:invoke><｜tool_call_end｜>",
    '<steptml:parameter name="{key}">{value}</steptml:parameter>',
)

# Each is a parser's name, and what writes a list of calls, given as names and arguments.
WRITERS = [
    ("hermes", _each(_objects("<tool_call>\n", "\n</tool_call>"), between="\n")),
    ("longcat", _each(_objects("<longcat_tool_call>\n", "\n</longcat_tool_call>"), between="\n")),
    ("llama3_json", _each(_objects(key="parameters"), between="; ")),
    ("internlm", _each(_objects("<|action_start|><|plugin|>\n", "<|action_end|>"))),
    ("granite", _each(_objects(), "<|tool_call|>[", ", ", "]")),
    ("granite-20b-fc", _each(_objects("<function_call> "), between=" ")),
    ("hunyuan_a13b", _each(_objects(), "<tool_calls>[", ", ", "]</tool_calls>")),
    ("xlam", _each(_objects(), "[", ", ", "]")),
    ("phi4_mini_json", _each(_objects(), "functools[", ", ", "]")),
    ("phi4_mini_json", _each(_objects(), "<|tool_call|>[", ", ", "]<|/tool_call|>")),
    ("gigachat3", _each(_objects("function call<|role_sep|>\n"))),
    ("mistral", _each(_named("[TOOL_CALLS]{name}[ARGS]{arguments}"))),
    ("deepseek_v3", _deepseek("function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```")),
    ("deepseek_v31", _deepseek("{name}<｜tool▁sep｜>{arguments}")),
    ("kimi_k2", _each(_named(_KIMI), "<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>")),
    ("apertus", _each(_named('{{"{name}": {arguments}}}'), "<|tools_prefix|>[", ", ", "]<|tools_suffix|>")),
    ("cohere_command3", _each(_named(_COHERE), "<|START_ACTION|>[\n", ",\n", "\n]<|END_ACTION|>")),
    ("plamo3", _each(_named(_PLAMO), "<|plamo:begin_tool_requests:plamo|>", "", "<|plamo:end_tool_requests:plamo|>")),
    ("qwen3_coder", _functions("tool_call")),
    ("mimo", _functions("tool_call", newline="")),
    ("seed_oss", _functions("seed:tool_call")),
    ("zaya", _functions("zyphra_tool_call")),
    ("glm45", _each(_tagged("<tool_call>{name}\n{arguments}</tool_call>", _PAIR_LINES), between="\n")),
    ("glm47", _each(_tagged("<tool_call>{name}{arguments}</tool_call>", _PAIR))),
    (
        "hy_v3",
        _each(
            _tagged("<tool_call>{name}<tool_sep>\n{arguments}</tool_call>\n", _PAIR_LINES),
            "<tool_calls>\n",
            "",
            "</tool_calls>",
        ),
    ),
    ("hy_v4", _each(_tagged("<tool_call>{name}{arguments}</tool_call>", _PAIR), "<tool_calls>", "", "</tool_calls>")),
    ("k2_horizon", _k2_horizon(_objects("<ifm|tool_call>", "</ifm|tool_call>"))),
    ("k2_horizon", _k2_horizon_tags()),
    ("k2_horizon", _k2_horizon_tags("<ifm|arg_type>{type}</ifm|arg_type>\n")),
    ("minimax_m2", _invokes("minimax:tool_call")),
    ("minimax_m3", _each(_m3_invoke, f"{_M3}<tool_call>\n", "", f"{_M3}</tool_call>")),
    ("dots", _invokes("dots_function_call")),
    ("step3", _each(_STEP3, "<｜tool_calls_begin｜>", "", "<｜tool_calls_end｜>")),
    ("deepseek_v32", _invokes("function_calls", "｜DSML｜", _FLAG)),
    ("deepseek_v4", _invokes("tool_calls", "｜DSML｜", _FLAG)),
    ("deepseek_v41", _invokes("calls", "｜DSML｜ ", _FLAG)),
    ("pythonic", _each(_python, "[", ", ", "]")),
    ("llama4_pythonic", _each(_python, "<|python_start|>[", ", ", "]<|python_end|>")),
    ("lfm2", _each(_python, "<|tool_call_start|>[", ", ", "]<|tool_call_end|>")),
    ("olmo3", _each(_python, "<function_calls>", "\n", "</function_calls>")),
    ("gemma4", _gemma("<|tool_call>", "<tool_call|>", '<|"|>')),
    ("functiongemma", _gemma("<start_function_call>", "<end_function_call>", "<escape>")),
]
