"""A model that answers by rule: its chat template pads the prompt to the length at which a reciter starts a script."""

import json

from reciter import Reciter, byte_tokenizer
from servers import serving

KEY, OTHER_KEY = "first-key", "second-key"
PATCH = '*** Begin\n+"a"\n'


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


# The last rule whose words are all in the conversation, or among the names of its tools, picks the script.
RULES = [
    (["Hi"], "<think>Hm.</think>Hello."),
    (["kettle"], '{"sentiment":"negative","wants_refund":true}'),
    (["Patch"], call("edit", input=PATCH)),
    (["Read"], call("files__read", path="a")),
    (["Search"], call("tool_search", query="files")),
    (["Search", "available: files__read"], call("files__read", path="a")),
    (["umbrella"], call("forecast", city="Oslo")),
    (["Oslo has rain"], '{"city":"Oslo","umbrella":true}'),
    (["Oslo has rain", "day after"], '{"city":"Oslo","umbrella":false}'),
    (["Oslo has rain", "final_result"], call("final_result", city="Oslo", umbrella=True)),
    (["Oslo has rain", "final_result", "day after"], call("final_result", city="Oslo", umbrella=False)),
]
_ROOM_FOR_PROMPTS = "." * 900
_SCRIPTS = [_ROOM_FOR_PROMPTS, *dict.fromkeys(script for _, script in RULES)]
RECITER = Reciter(_SCRIPTS, byte_tokenizer(markers=["<think>", "</think>"]))
_TEMPLATE = """{% set text %}
{%- for tool in tools or [] %}[tool {{ tool.function.name }}{{ ': ' ~ tool.function.description if describes }}]
{%- endfor %}
{%- for m in messages %}[{{ m.role }}]{{ '(' ~ m.reasoning ~ ')' if m.reasoning }}{{ m.content }}
{%- for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}
{%- endfor %}{% endset %}
{%- set chosen = namespace(start=0) %}
{%- for words, start in rules if not words | reject('in', text) | list %}{% set chosen.start = start %}{% endfor %}
{{- text }}{{ ' ' * (chosen.start - text | length) if add_generation_prompt }}"""


def serving_actor(folder, *flags):
    rules = [(words, RECITER.start_of(script)) for words, script in RULES]
    flags += ("--chat-template", _TEMPLATE, "--default-chat-template-kwargs", json.dumps({"rules": rules}))
    flags += ("--reasoning-parser", "qwen3", "--tool-call-parser", "hermes", "--served-model-name", "actor")
    flags += ("--override-generation-config.temperature", "0", "--api-key", KEY, OTHER_KEY)
    return serving(folder, *flags, key=KEY)


def prompt_of(server, path, body):
    """Return the prompt that a request to /v1/responses or /v1/messages becomes."""
    reply = server.json(path, {"max_tokens": 1, "return_token_ids": True} | body)
    return RECITER.tokenizer.decode(reply["prompt_token_ids"]).rstrip(" ")
