"""What openai-harmony makes of conversations and replies. Run as a module, this records it for the tests.

The library needs its vocabulary: set TIKTOKEN_ENCODINGS_BASE to a folder that holds o200k_base.tiktoken.
"""

import functools
import json

import openai_harmony as harmony
from harmony_cases import CONVERSATIONS, DATE, RECORD_PATH, REPLIES
from reciter import APART


@functools.cache
def encoding():
    return harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)


def prompt_tokens(messages, options):
    leading = messages[0]["role"] in ("system", "developer")
    opening = [_message("system", _system_content(options))]
    if leading or options.get("tools"):
        opening.append(_developer_message(messages[0]["content"] if leading else None, options.get("tools")))
    history = _history(messages[leading:])
    # The library drops old reasoning only up to the first answer. The format's guide asks for it up to the last.
    last_answer = max((index for index, each in enumerate(history) if each.channel == "final"), default=0)
    history = [each for index, each in enumerate(history) if each.channel != "analysis" or index > last_answer]
    conversation = harmony.Conversation.from_messages(opening + history)
    return encoding().render_conversation_for_completion(conversation, harmony.Role.ASSISTANT)


def prompt_pieces(messages, options):
    """Return each special token as a list of its text, between the texts of the other tokens."""
    pieces = []
    run = []
    for token in prompt_tokens(messages, options):
        if encoding().is_special_token(token):
            pieces += [encoding().decode(run), [encoding().decode([token])]]
            run = []
        else:
            run.append(token)
    return list(filter(None, [*pieces, encoding().decode(run)]))


def parse(reply):
    """Return the channel, the recipient and the text of each message."""
    tokens = [token for piece in reply.split(APART) for token in encoding().encode(piece, allowed_special="all")]
    messages = encoding().parse_messages_from_completion_tokens(tokens, harmony.Role.ASSISTANT)
    return [[each.channel, each.recipient, each.content[0].text] for each in messages]


def record():
    return {
        "prompts": {name: prompt_pieces(*conversation) for name, conversation in CONVERSATIONS.items()},
        "parses": {name: parse(reply) for name, reply in REPLIES.items()},
    }


def _message(role, content):
    return harmony.Message.from_role_and_content(harmony.Role(role), content)


def _system_content(options):
    content = harmony.SystemContent.new().with_conversation_start_date(DATE)
    if "reasoning_effort" in options:
        content.with_reasoning_effort(harmony.ReasoningEffort[options["reasoning_effort"].upper()])
    if "model_identity" in options:
        content.with_model_identity(options["model_identity"])
    return content


def _developer_message(instructions, tools):
    content = harmony.DeveloperContent.new()
    if instructions:
        content.with_instructions(instructions)
    if tools:
        content.with_function_tools(
            [harmony.ToolDescription(**{"description": ""} | each["function"]) for each in tools]
        )
    return _message("developer", content)


def _history(messages):
    history = []
    recipients = {}
    for message in messages:
        if message["role"] == "assistant":
            calls = message.get("tool_calls", [])
            recipients |= {call["id"]: f"functions.{call['function']['name']}" for call in calls}
            texts = {"analysis": message.get("reasoning"), "commentary" if calls else "final": message["content"]}
            history += [_message("assistant", text).with_channel(channel) for channel, text in texts.items() if text]
            for call in calls:
                written = _message("assistant", call["function"]["arguments"]).with_channel("commentary")
                history.append(written.with_recipient(recipients[call["id"]]).with_content_type("json"))
        elif message["role"] == "tool":
            author = harmony.Author.new(harmony.Role.TOOL, recipients[message["tool_call_id"]])
            result = harmony.Message.from_author_and_content(author, message["content"])
            history.append(result.with_channel("commentary").with_recipient("assistant"))
        elif message["role"] == "user":
            history.append(_message("user", message["content"]))
        else:
            history.append(_developer_message(message["content"], tools=None))
    return history


if __name__ == "__main__":
    sections = []
    for section, cases in record().items():
        lines = [f"  {json.dumps(name)}: {json.dumps(case, ensure_ascii=False)}" for name, case in cases.items()]
        sections.append(f' "{section}": {{\n' + ",\n".join(lines) + "\n }")
    RECORD_PATH.write_text("{\n" + ",\n".join(sections) + "\n}\n", encoding="utf-8")
