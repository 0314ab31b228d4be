"""Gemma 4's tokens and calls, and a small chat template that lays a conversation out as its own does."""

import json

from reciter import byte_tokenizer

QUOTE = '<|"|>'
MARKERS = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", QUOTE]
TURN_MARKERS = ["<|turn>", "<turn|>", "<|tool_response>", "<tool_response|>", "<|think|>"]
# Results stand inside the turn of their calls, and that message's text comes only after them.
TEMPLATE = """
{%- if enable_thinking %}<|think|>{% endif %}
{%- for tool in tools or () %}{{ tool.function.description }}{% endfor %}
{%- for m in messages if m.role != 'tool' %}
    {%- if loop.first or m.role != 'assistant' or loop.previtem.role != 'assistant' %}
        {{- ('' if loop.first else '<turn|>\n') + '<|turn>' + m.role.replace('assistant', 'model') + '\n' }}
    {%- endif %}
    {%- if m.reasoning %}{{ '<|channel>thought\n' + m.reasoning + '\n<channel|>' }}{% endif %}
    {%- for call in m.tool_calls %}<|tool_call>call:{{ call.function.name + '{' }}
        {%- for key, value in call.function.arguments | dictsort %}{{ key }}:<|"|>{{ value }}<|"|>{% endfor -%}
    }<tool_call|>{% endfor %}
    {%- for call in m.tool_calls %}{% for result in messages if result.tool_call_id == call.id -%}
        <|tool_response>{{ result.content }}<tool_response|>
    {%- endfor %}{% endfor %}
    {%- if m.content is string %}{{ m.content }}{% else %}{{ m.content | map(attribute='text') | map('trim') | join }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt and messages[-1].role != 'tool' %}
    {{- '<turn|>\n<|turn>model\n' + ('' if enable_thinking else '<|channel>thought\n<channel|>') }}
{%- elif add_generation_prompt and enable_thinking %}{{ '<|channel>thought\n' }}{% endif %}"""


def gemma_tokenizer():
    tokenizer = byte_tokenizer(markers=["<b>"], special_markers=MARKERS + TURN_MARKERS, eos="<eos>")
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def value_text(value):
    if isinstance(value, str):
        return QUOTE + value + QUOTE
    if isinstance(value, list):
        return "[" + ",".join(map(value_text, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{value_text(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    return json.dumps(value)


def call_text(name, arguments):
    return f"<|tool_call>call:{name}{value_text(arguments)}<tool_call|>"


def thought(text):
    return f"<|channel>thought\n{text}<channel|>"
