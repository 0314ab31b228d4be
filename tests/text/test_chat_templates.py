"""The text of every message reaches the prompt, whatever form a template wants it in."""

import pytest
from reciter import byte_tokenizer

from tokenmill import InvalidRequestError
from tokenmill.text.chat.templates import ChatTemplates, Rendering
from tokenmill.text.tokens.tokenizer import Tokenizer

CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}


@pytest.fixture(scope="module")
def render():
    templates = ChatTemplates(Tokenizer(byte_tokenizer()))

    def render(body, messages, **options):
        template = "{% for m in messages %}[{{ m.role }}]" + body + "{% endfor %}"
        [text] = templates.render(messages, Rendering(template, {}, **options)).pieces
        return text

    yield render
    templates.close()


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content }}",
        "{{ m['content'] | trim }}",
        "{{ '' + m.content }}",
        "{% for part in m.content %}{{ part.text }}{% endfor %}",
        "{{ m.content[0].text }}",
        "{{ m.content | map(attribute='text') | join }}",
        "{% set parts = m.content %}{% for part in parts if part.type == 'text' %}{{ part.text }}{% endfor %}",
        "{% if m.content is string %}{{ m.content }}{% else %}{% for _ in m.content %}{% endfor %}{% endif %}",
        "{% if m.role == 'system' %}{{ m.content.strip() }}{% else %}{{ m.content[0].text }}{% endif %}",
    ],
)
@pytest.mark.parametrize("as_parts", [False, True])
def test_strings_or_parts(render, body, as_parts):
    texts = {"system": "Be brief.", "user": "Rain?", "assistant": "No."}
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}] if as_parts else text}
        for role, text in texts.items()
    ]
    assert render(body, messages) == "[system]Be brief.[user]Rain?[assistant]No."


def test_a_text_that_would_be_left_out_is_an_error(render):
    messages = [{"role": "user", "content": "Rain?"}, {"role": "tool", "content": "Wet"}]
    with pytest.raises(InvalidRequestError, match="leaves out the text of 'tool' messages"):
        render("{{ m.content if m.role != 'tool' }}", messages)
    with pytest.raises(InvalidRequestError, match="Set its content format to auto"):
        render("{{ m.content[0].text }}", messages, content_format="string")


def test_a_short_text_is_not_found_by_chance(render):
    messages = [{"role": "user", "content": "Is 2+2 4?"}, {"role": "tool", "content": "4"}]
    with pytest.raises(InvalidRequestError, match="leaves out the text of 'tool' messages"):
        render("{{ m.content if m.role != 'tool' }}", messages)


def test_parts_are_joined_for_a_template_that_reads_only_the_first(render):
    parts = [{"type": "text", "text": text} for text in ("Rain?", "Snow?")]
    assert render("{{ m.content[0].text }}", [{"role": "user", "content": parts}]) == "[user]Rain?\nSnow?"


def test_a_system_message_that_is_shown_only_beside_a_last_question(render):
    body = "{{ messages[0].content if loop.last and m.role == 'user' }}{{ m.content if m.role != 'system' }}"
    texts = {"system": "Be brief.", "user": "Rain?", "assistant": "No."}
    messages = [{"role": role, "content": text} for role, text in texts.items()]
    assert render(body, messages[:2]) == "[system][user]Be brief.Rain?"
    assert render(body, messages) == "[user]Be brief.\n\nRain?[assistant]No."


def test_a_system_message_may_be_reworded(render):
    messages = [{"role": "system", "content": "Be /quiet brief."}, {"role": "user", "content": "Rain?"}]
    assert render("{{ m.content | replace('/quiet ', '') }}", messages) == "[system]Be brief.[user]Rain?"


def test_a_refusal_is_a_messages_text(render):
    assert render("{{ m.content }}", [{"role": "assistant", "content": None, "refusal": "No."}]) == "[assistant]No."


def test_a_system_message_reaches_a_template_that_has_none(render):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rain?"}]
    assert render("{{ m.content if m.role != 'system' }}", messages) == "[user]Be brief.\n\nRain?"


def test_a_developer_message_keeps_its_role_only_where_the_template_knows_it(render):
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Rain?"}]
    assert render("{{ m.content }}", messages) == "[system]Be brief.[user]Rain?"
    assert render("{{ '!' if m.role == 'developer' }}{{ m.content }}", messages) == "[developer]!Be brief.[user]Rain?"


@pytest.mark.parametrize(
    ("body", "written"),
    [
        # As DeepSeek-R1's does, this one sees calls only beside a null content, and wants their arguments as text.
        (
            "{% if m.content is none %}{% for c in m.tool_calls %}{{ c.type + ' ' + c.function.arguments }}"
            "{% endfor %}{% else %}{{ m.content }}{% endif %}",
            '{text}[assistant]function {{"city": "Oslo"}}',
        ),
        (
            "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}",
            '{text}{{"city": "Oslo"}}',
        ),
        (
            "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments }}{% endfor %}",
            '{text}{{"city": "Oslo"}}',
        ),
    ],
    ids=["null and text", "object", "text"],
)
@pytest.mark.parametrize("content", [None, "", "I look."])
def test_a_call_in_the_history(render, body, written, content):
    calling = {"role": "assistant", "content": content, "tool_calls": [CALL]}
    messages = [{"role": "user", "content": "Rain?"}, calling, {"role": "tool", "content": "Wet"}]
    turn = ("[assistant]" + written.format(text=content or "")).replace("[assistant][assistant]", "[assistant]")
    assert render(body, messages) == f"[user]Rain?{turn}[tool]Wet"
