"""Tells from a chat template's text how its model writes tool calls."""

# ruff: noqa: RUF001

from tokenmill.text.formats.tool_formats import DEEPSEEK_CALLS, MINIMAX_NAMESPACE

# The first format whose signs are all in a chat template is the template's. None stands for one that is not known.
_SIGNS: list[tuple[str | None, tuple[str, ...]]] = [
    ("k2_horizon", ("<ifm|tool_calls>",)),
    ("minimax_m3", (MINIMAX_NAMESPACE, "<tool_call>")),
    ("deepseek_v3", (DEEPSEEK_CALLS, "```json")),
    ("deepseek_v31", (DEEPSEEK_CALLS,)),
    ("deepseek_v32", ("｜DSML｜", "function_calls>")),
    ("deepseek_v41", ("｜DSML｜", " calls>")),
    ("deepseek_v4", ("｜DSML｜", "tool_calls>")),
    ("gemma4", ("<|tool_call>",)),
    ("mistral", ("[TOOL_CALLS]",)),
    ("qwen3_coder", ("<tool_call>", "<function=", "<parameter=")),
    ("seed_oss", ("<seed:tool_call>", "<function=")),
    ("zaya", ("<zyphra_tool_call>", "<function=")),
    ("hy_v3", ("<tool_calls>", "<tool_sep>", "<arg_key>")),
    ("hy_v4", ("<tool_calls>", "<tool_call>", "<arg_key>")),
    ("glm47", ("<tool_call>", "<arg_key>")),
    ("minimax_m2", ("<minimax:tool_call>", "<invoke name=")),
    ("dots", ("<dots_function_call>", "<invoke name=")),
    ("step3", ("<｜tool_calls_begin｜>", "<steptml:invoke")),
    ("kimi_k2", ("<|tool_calls_section_begin|>",)),
    ("functiongemma", ("<start_function_call>",)),
    (None, ("<function=",)),
    (None, ("<arg_key>",)),
    (None, ("<invoke name=",)),
    ("hermes", ("<tool_call>", '"name":')),
    ("llama3_json", ("<|start_header_id|>", '"name":', '"parameters":')),
    ("llama4_json", ("<|header_start|>", '"name":', '"parameters":')),
    ("longcat", ("<longcat_tool_call>", '"name":')),
    ("hunyuan_a13b", ('<tool_calls>[{"name":',)),
    ("internlm", ("<|action_start|>", "<|plugin|>")),
    ("granite", ("<|start_of_role|>", "<|tool_call|>")),
    ("granite-20b-fc", ("<function_call>", '"name":')),
    ("phi4_mini_json", ("functools[",)),
    ("phi4_mini_json", ("<|tool_call|>", "<|/tool_call|>")),
    ("gigachat3", ("<|role_sep|>", "function call")),
    ("apertus", ("<|tools_prefix|>",)),
    ("cohere_command3", ("<|START_ACTION|>",)),
    ("plamo3", ("<|plamo:begin_tool_requests:plamo|>",)),
    ("lfm2", ("<|tool_call_start|>",)),
    ("olmo3", ("<function_calls>", "<functions>")),
    ("pythonic", ("[func_name1(",)),
    ("xlam", ('[{"name": "tool_call_name", "arguments":',)),
]


def detect_tool_format(chat_template: str) -> str | None:
    """Return the key in TOOL_FORMATS that a template's text implies, if there is one."""
    text = chat_template.replace('\\"', '"')
    return next((name for name, signs in _SIGNS if all(sign in text for sign in signs)), None)


def template_for_tools(template: str | dict[str, str] | None) -> str:
    """A tokenizer may have several chat templates, by name."""
    if isinstance(template, dict):
        return template.get("tool_use") or template.get("default", "")
    return template or ""
