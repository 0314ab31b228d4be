"""What is special to K2 Horizon: a pair of reasoning tags for each effort, and types that the model names."""

import pytest
from text.test_parser_choice import tokenizer_with
from text.test_tool_formats import calls_of, parse

from tokenmill.text.formats.reasoning import ReasoningState
from tokenmill.text.formats.reply_formats import REPLY_FORMATS
from tokenmill.text.formats.tool_formats import TOOL_FORMATS
from tokenmill.text.parsers.choice import choose_parsers
from tokenmill.text.parsers.parts import Content, Reasoning

TAGS = REPLY_FORMATS["k2_horizon"]


@pytest.mark.parametrize("word", ["think", "think_fast", "think_faster"])
def test_the_prompt_may_open_the_reasoning_of_any_effort(word):
    start = f"<ifm|{word}>"
    end = f"</ifm|{word}>"
    tokenizer = tokenizer_with(markers=["<|bot|>", start, end])

    def state_after(reply):
        return TAGS.state_after(tokenizer, tokenizer.encode(f"Hi<|bot|>assistant\n{reply}"), is_continued=False)

    assert state_after("") is ReasoningState.OPTIONAL
    assert state_after(f"{start}\n") is state_after(f"{start}\nHm") is ReasoningState.OPEN
    assert state_after(f"{start}\n{end}\n") is state_after(f"{start}Hm{end}Yes") is ReasoningState.OFF
    assert parse(f"Hm.{end}Yes.", None, ReasoningState.OPEN, TAGS) == [Reasoning("Hm."), Content("Yes.")]


def test_a_template_shows_its_reasoning_even_if_it_cuts_other_tags():
    template = "{{ m.content.split('</think>')[-1] }}<ifm|think></ifm|think>"
    assert choose_parsers(tokenizer_with(template), "jais", None).reply_format is TAGS


@pytest.mark.parametrize(
    ("schema", "stated", "text", "expected"),
    [
        (None, "integer", "7", 7),
        (None, "Array[string]", '["a"]', ["a"]),
        (None, "any", "7", "7"),
        ({"type": ["string", "integer"]}, "string", "7", "7"),
        ({"type": ["string", "integer"]}, "integer", "7", 7),
        ({"type": "integer"}, "string", "7", 7),
        ({"type": "string"}, "integer", "7", "7"),
        ({"enum": ["a", 7]}, "string", "7", 7),
        ({"type": ["string", "null"], "minLength": 9}, "string", "null", None),
    ],
)
def test_a_stated_type_counts_where_the_schema_allows_it(schema, stated, text, expected):
    call = (
        f"<ifm|tool_calls><ifm|tool_call>f<ifm|arg_key>a</ifm|arg_key><ifm|arg_type>{stated}</ifm|arg_type>"
        f"<ifm|arg_value>{text}</ifm|arg_value></ifm|tool_call></ifm|tool_calls>"
    )
    schemas = {"f": {"properties": {"a": schema} if schema else {}}}
    assert calls_of(parse(call, TOOL_FORMATS["k2_horizon"], schemas=schemas)) == [("f", {"a": expected})]
