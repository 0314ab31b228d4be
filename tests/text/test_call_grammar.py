"""In each format, the grammar of strict tools takes what the parser reads as a call, and binds its arguments."""

import llguidance
import pytest
from reciter import byte_tokenizer
from text.test_bare_parameters import call_text

from tokenmill import StructuredOutputsParams
from tokenmill.text.formats.reasoning import ReasoningState
from tokenmill.text.formats.tool_formats import TOOL_FORMATS
from tokenmill.text.grammars.calls import OptionalCalls
from tokenmill.text.grammars.grammars import Grammars
from tokenmill.text.parsers.parts import ToolArguments, ToolCall, merge_parts
from tokenmill.text.parsers.reply import ReplyParser
from tokenmill.text.tokens.tokenizer import Tokenizer

ARGUMENTS = '{"city": "Oslo"}'
TOOLS = {"weather": {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}}, "clock": {"type": "object"}}
CALLS, CALLS_END, CALL, CALL_END, SEPARATOR = TOOL_FORMATS["deepseek_v3"].markers
# A format, and how it writes what comes before the calls, one call, what parts two, and what follows them.
WRITINGS = [
    ("hermes", "", '<tool_call>\n{"name": "weather", "arguments": @}\n</tool_call>', "\n", ""),
    ("llama3_json", "", '{"name": "weather", "parameters": @}', "; ", ""),
    ("llama3_json", "<|python_tag|>", '{"name": "weather", "parameters": @}', "; ", ""),
    ("llama4_json", "<|python_start|>", '{"name": "weather", "parameters": @}', "; ", "<|python_end|>"),
    ("mistral", "[TOOL_CALLS] [", '{"name": "weather", "arguments": @}', ", ", "]"),
    ("mistral", "", "[TOOL_CALLS]weather[ARGS]@", "", ""),
    ("deepseek_v3", CALLS, f"{CALL}function{SEPARATOR}weather\n```json\n@\n```{CALL_END}", "\n", CALLS_END),
    ("deepseek_v31", CALLS, f"{CALL}weather{SEPARATOR}@{CALL_END}", "", CALLS_END),
    ("qwen3_coder", "", call_text("weather", {"city": "Oslo"}), "\n", ""),
]


@pytest.fixture(scope="module")
def grammars():
    made = Grammars(compact_json=False)
    yield made
    made.close()


def acceptor(grammars, format_name, markers_are, answer=None, allows_several=True, tools=TOOLS):
    tool_format = TOOL_FORMATS[format_name]
    hf = byte_tokenizer(**{} if markers_are == "spelt" else {markers_are: tool_format.markers})
    tokenizer = Tokenizer(hf)
    grammar = grammars.compile(answer, OptionalCalls(tool_format, tools, allows_several), tokenizer)
    vocabulary = llguidance.LLTokenizer(tokenizer.to_json(), len(hf), [hf.eos_token_id])

    def accepts(text):
        matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
        for token_id in [*tokenizer.encode(text), hf.eos_token_id]:
            assert not matcher.is_error(), matcher.get_error()
            if not matcher.compute_logit_bias()[token_id]:
                return False
            matcher.consume_token(token_id)
        return True

    return accepts


@pytest.mark.parametrize("markers_are", ["spelt", "markers", "special_markers"])
@pytest.mark.parametrize("writing", WRITINGS, ids=lambda writing: writing[0])
def test_calls_are_bound(grammars, writing, markers_are):
    format_name, opening, call, between, closing = writing
    one, two = (opening + between.join([call.replace("@", ARGUMENTS)] * count) + closing for count in (1, 2))
    parser = ReplyParser(ReasoningState.OFF, TOOL_FORMATS[format_name], TOOLS)
    expected = [
        ToolCall(0, "weather"),
        ToolArguments(0, ARGUMENTS),
        ToolCall(1, "weather"),
        ToolArguments(1, ARGUMENTS),
    ]
    assert merge_parts(parser.feed(two) + parser.finish()) == expected

    free = acceptor(grammars, format_name, markers_are)
    shaped = acceptor(grammars, format_name, markers_are, StructuredOutputsParams(choice=["yes", "no"]))
    for accepts in (free, shaped):
        assert accepts(one) and accepts(two) and accepts("yes")
        assert not accepts(one.replace("Oslo", "Rome"))
        assert not accepts(one.replace("weather", "wealth"))
        assert not accepts("Rome".join(two.rsplit("Oslo", 1)))
    assert free('It is {"wet": 1}.') and free('{"wet": 1}') and free("") and not shaped("maybe")
    if not one.startswith("{"):
        assert free("I look. " + one) and not free("I look. " + one.replace("Oslo", "Rome"))
    single = acceptor(grammars, format_name, markers_are, allows_several=False)
    assert single(one) and not single(two)
