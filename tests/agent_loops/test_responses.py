"""/v1/responses: the store, background responses, Codex's tools and truncation, through the openai client."""

import asyncio
import re

import openai
import psutil
import pydantic
import pytest
from actor import KEY, OTHER_KEY, PATCH, prompt_of
from conversations import stream_events
from openai.types.responses import Response, ResponseStreamEvent
from proxy.test_proxy import Mock, proxying
from reciter import CONTEXT
from servers import wait_until

from tokenmill.server.responses.store import Finished, Key, ResponseStore, Running
from tokenmill.web.wire import HttpError

PATH = "/v1/responses"
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
ENDLESS = {"input": "Go", "background": True, "extra_body": {"ignore_eos": True}}  # until the context is full
READ = {"type": "function", "name": "read", "description": "Opens one.", "parameters": {"type": "object"}}
FILES = {"type": "namespace", "name": "files", "description": "The disk.", "tools": [READ]}
EDIT = {"type": "custom", "name": "edit", "description": "Edits."}


def responses_at(server, key=KEY):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0).responses


@pytest.fixture(scope="module")
def responses(actor):
    return responses_at(actor)


def prompt_after(server, response, text="Next", **fields):
    return prompt_of(server, PATH, {"input": text, "previous_response_id": response.id} | fields)


def ended(responses, response):
    wait_until(lambda: responses.retrieve(response.id).status not in ("queued", "in_progress"))
    return responses.retrieve(response.id)


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_is_retrieved_as_it_was_sent_until_it_is_deleted(responses, stream):
    options = {"input": "Hi", "top_logprobs": 2, "metadata": {"a": "b"}, "user": "me"}
    response = list(responses.create(**options, stream=True))[-1].response if stream else responses.create(**options)
    assert responses.retrieve(response.id).to_dict() == response.to_dict()
    assert (response.output_text, response.user, len(response.output[1].content[0].logprobs)) == ("Hello.", "me", 6)
    responses.delete(response.id)
    with pytest.raises(openai.NotFoundError, match="was deleted, or has expired"):
        responses.retrieve(response.id)


def test_a_conversation_goes_on_and_branches_without_its_instructions(actor, responses):
    first = responses.create(input="Hi", instructions="Be brief.")
    second = responses.create(input="More", previous_response_id=first.id)
    turn = "[assistant](Hm.)Hello."
    assert prompt_after(actor, first, instructions="Be kind.") == f"[system]Be kind.[user]Hi{turn}[user]Next"
    responses.delete(first.id)
    assert prompt_after(actor, second) == f"[user]Hi{turn}[user]More{turn}[user]Next"


def test_a_call_that_was_cut_off_is_not_part_of_the_history(actor, responses):
    cut = responses.create(input="Read", tools=[FILES], max_output_tokens=55)
    assert [(item.type, item.status) for item in cut.output] == [("function_call", "incomplete")]
    assert prompt_after(actor, cut) == "[user]Read[user]Next"


def test_a_response_is_not_found_by_another_key_or_if_it_was_not_stored(actor, responses):
    stored = responses.create(input="Hi")
    unstored = responses.create(input="Hi", store=False)
    for client, response_id in ((responses_at(actor, OTHER_KEY), stored.id), (responses, unstored.id)):
        for use in (client.retrieve, client.cancel, client.delete):
            with pytest.raises(openai.NotFoundError, match="not found"):
                use(response_id)
        with pytest.raises(openai.NotFoundError) as caught:
            client.create(input="Hi", previous_response_id=response_id)
        assert caught.value.param == "previous_response_id"
    assert responses.retrieve(stored.id).output_text == "Hello."


def test_a_request_id_that_comes_twice_replaces_nothing(actor, responses):
    first, second = (responses.create(input=f"Hi {n}", extra_headers={"X-Request-Id": "twice"}) for n in (1, 2))
    assert first.id == "resp_twice"
    assert prompt_after(actor, first).startswith("[user]Hi 1") and prompt_after(actor, second).startswith("[user]Hi 2")


def test_the_oldest_responses_make_room_and_one_that_cannot_fit_takes_none(forgetful):
    responses = responses_at(forgetful)
    made = [responses.create(input="Hi", metadata={"a": "a" * size}) for size in (9000, 9000, 9000, 9000, 40000)]
    assert [forgetful.request(f"{PATH}/{each.id}")[0] for each in made] == [404, 404, 200, 200, 404]


def test_a_response_expires():
    async def wait_for_expiry():
        store = ResponseStore(max_bytes=10_000, max_age_s=0.01)
        key = Key(b"", "resp_a")
        running = Running(dict, asyncio.current_task(), is_background=False, events=None)
        store.start(key, running)
        store.finish(key, running, Finished("completed", b"{}", b"{}", is_background=False, events=None))
        assert store.find(key, "id").status == "completed"
        while True:
            await asyncio.sleep(0.01)
            store.find(key, "id")

    with pytest.raises(HttpError, match=r"expired: this server keeps responses for 0\.01 seconds"):
        asyncio.run(wait_for_expiry())


def test_a_background_response_is_polled_and_continued(actor, responses):
    queued = responses.create(input="Hi", background=True)
    assert (queued.status, queued.output) == ("queued", [])
    assert ended(responses, queued).output_text == "Hello."
    assert prompt_after(actor, queued).endswith("Hello.[user]Next")
    with pytest.raises(openai.BadRequestError, match="ended as completed"):
        responses.cancel(queued.id)


def test_a_background_stream_goes_on_without_its_client_and_is_resumed(responses):
    with responses.create(**ENDLESS, max_output_tokens=60, stream=True) as stream:
        head = [next(stream) for _ in range(3)]
    response_id = head[0].response.id
    events = head + list(responses.retrieve(response_id, stream=True, starting_after=2))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].response.usage.output_tokens == 60
    assert list(responses.retrieve(response_id, stream=True)) == events


def test_cancelling_or_deleting_a_background_response_stops_its_work(actor, responses):
    num_before = actor.metric("generation_tokens_total")
    cancelled, deleted = responses.create(**ENDLESS), responses.create(**ENDLESS)
    follower = responses.create(**ENDLESS, stream=True)
    with pytest.raises(openai.BadRequestError, match="still running"):
        responses.create(input="Hi", previous_response_id=cancelled.id)
    responses.delete(deleted.id)
    responses.cancel(next(follower).response.id)
    assert [responses.cancel(cancelled.id).status for _ in range(2)] == ["cancelled"] * 2
    assert "response.incomplete" not in [event.type for event in follower]
    wait_until(lambda: actor.metric("num_requests_running") == 0)
    assert actor.metric("generation_tokens_total") - num_before < CONTEXT - 100
    assert responses.retrieve(cancelled.id).status == "cancelled"
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(deleted.id)
    with pytest.raises(openai.BadRequestError, match="status cancelled"):
        responses.create(input="Hi", previous_response_id=cancelled.id)


def test_a_background_response_that_fails_says_why(responses):
    masks = {"allowed_token_ids": [5], "guided_choice": ["yes"]}
    failed = ended(responses, responses.create(input="Hi", background=True, extra_body=masks))
    assert failed.status == "failed" and failed.error.message


def test_only_a_background_response_is_cancelled_or_streamed_again(responses):
    response = responses.create(input="Hi")
    with pytest.raises(openai.BadRequestError, match="Cannot cancel a synchronous response"):
        responses.cancel(response.id)
    with pytest.raises(openai.BadRequestError, match="background and stream"):
        responses.retrieve(response.id, stream=True)


def test_responses_outlive_the_engine(forgetful):
    responses = responses_at(forgetful)
    first = responses.create(input="Hi")
    children = psutil.Process(forgetful.process.pid).children()
    [engine] = [child for child in children if "tokenmill.engine.process" in child.cmdline()]
    engine.suspend()  # so that the next response is still open when the engine is lost
    running = responses.create(input="More", previous_response_id=first.id, background=True)
    engine.kill()
    assert ended(responses, running).output_text == "Hello."
    assert prompt_after(forgetful, first) == "[user]Hi[assistant](Hm.)Hello.[user]Next"


def test_the_proxy_finds_the_server_that_holds_a_response(actor, forgetful):
    direct = [responses_at(server).create(input=f"Hi {n}") for n, server in enumerate((actor, forgetful))]
    with proxying("--prefill", actor.url, "--decode", actor.url, forgetful.url) as proxy:
        proxy.key = KEY
        responses = responses_at(proxy)
        for number, response in enumerate(direct):  # of which this proxy knows nothing, as after a restart
            assert prompt_after(proxy, response).startswith(f"[user]Hi {number}")
        for _ in range(2):
            first = ended(responses, responses.create(input="Hi", background=True))
            *_, last = responses.create(input="More", previous_response_id=first.id, stream=True)
            assert prompt_after(proxy, last.response).count("Hello.") == 2
            responses.delete(first.id)
            with pytest.raises(openai.NotFoundError):  # nor has the prefill server kept its one token
                responses.retrieve(first.id)


def test_the_proxy_asks_the_holder_first_and_does_not_take_its_absence_for_an_expiry():
    with Mock() as one, Mock() as two, proxying("--prefill", one.url, "--decode", one.url, two.url) as proxy:
        reply = proxy.request(PATH, {"input": "Hi"}, {"X-Request-Id": "a"})[2].decode()
        holder, other = (one, two) if f'"{one.url}"' in reply else (two, one)
        other.script = 404
        other.seen.clear()
        assert [proxy.request(f"{PATH}/resp_a")[0] for _ in range(3)] == [200] * 3 and not other.seen
        for script, status in ((429, 429), (404, 404), ("drop", 503)):
            holder.script = script
            assert proxy.request(PATH, {"input": "Hi", "previous_response_id": "resp_a"})[0] == status


def only_item(server, body):
    """Return the one output item, on which a whole response and a stream must agree."""
    events = [EVENT.validate_python(event) for event in stream_events(server, PATH, body)]
    [item] = events[-1].response.output
    [whole] = Response.model_validate(server.json(PATH, body)).output
    ids = {"id", "call_id"}
    assert item == events[-2].item and item.model_dump(exclude=ids) == whole.model_dump(exclude=ids)
    return item, events


@pytest.mark.parametrize("tool_choice", ["auto", {"type": "custom", "name": "edit"}])
def test_a_custom_tool_takes_free_text(actor, tool_choice):
    item, events = only_item(actor, {"input": "Patch", "tools": [EDIT], "tool_choice": tool_choice})
    assert (item.type, item.name, item.input) == ("custom_tool_call", "edit", PATCH)
    assert "".join(event.delta for event in events if event.type == "response.custom_tool_call_input.delta") == PATCH
    result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "Done"}
    resent = prompt_of(actor, PATH, {"input": [{"role": "user", "content": "Patch"}, item.to_dict(), result]})
    assert resent == '[user]Patch[assistant]edit{"input": "*** Begin\\n+\\"a\\"\\n"}[tool]Done'
    assert prompt_after(actor, events[-1].response, [result]) == resent


def test_a_custom_tools_regex_is_enforced_and_its_lark_grammar_is_shown(actor):
    def edit_with(syntax, definition):
        return [EDIT | {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}]

    item, _ = only_item(
        actor, {"input": "Patch", "tools": edit_with("regex", "[0-9]{3}"), "parallel_tool_calls": False}
    )
    assert re.fullmatch("[0-9]{3}", item.input)
    body = {"input": "Hi", "tools": edit_with("lark", 'start: "a"'), "chat_template_kwargs": {"describes": True}}
    assert 'this Lark grammar:\n\nstart: "a"' in prompt_of(actor, PATH, body)


@pytest.mark.parametrize("tool_choice", ["auto", {"type": "function", "name": "read"}])
def test_a_call_names_its_namespace(actor, tool_choice):
    body = {"input": "Read", "tools": [FILES, {"type": "web_search"}], "tool_choice": tool_choice}
    item, events = only_item(actor, body)
    assert (item.namespace, item.name, item.arguments) == ("files", "read", '{"path": "a"}')
    assert [tool.type for tool in events[-1].response.tools] == ["namespace"]
    result = {"type": "function_call_output", "call_id": item.call_id, "output": [{"type": "input_image"}]}
    body |= {"input": [item.to_dict(), result], "chat_template_kwargs": {"describes": True}}
    assert prompt_of(actor, PATH, body) == (
        '[tool files__read: The disk.\n\nOpens one.][assistant]files__read{"path": "a"}'
        "[tool][input_image left out: only text can be shown]"
    )


def test_tools_that_a_search_finds_or_an_item_adds_can_be_called(actor):
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    item, events = only_item(actor, {"input": "Search", "tools": [search]})
    assert (item.type, item.execution, item.arguments) == ("tool_search_call", "client", {"query": "files"})
    found = {"type": "tool_search_output", "call_id": item.call_id, "tools": [FILES]}
    item, events = only_item(actor, {"input": [found], "previous_response_id": events[-1].response.id})
    assert (item.namespace, item.name) == ("files", "read")
    added = {"type": "additional_tools", "role": "developer", "tools": [EDIT]}
    assert prompt_after(actor, events[-1].response, [added]).startswith("[tool files__read][tool edit][user]Search")


def test_allowed_tools_are_the_only_ones_shown(actor):
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "edit"}]}
    body = {"input": "Hi", "tools": [FILES, EDIT], "tool_choice": choice}
    assert prompt_of(actor, PATH, body) == "[tool edit][user]Hi"


def test_truncation_drops_whole_old_turns_and_keeps_the_instructions(actor):
    turns = [{"role": role, "content": f"{n}" * 300} for n in range(5) for role in ("user", "assistant")][:-1]
    body = {"instructions": "Be brief.", "input": turns, "max_output_tokens": 1, "store": False}
    assert "maximum context length" in actor.json(PATH, body, 400)["error"]["message"]
    kept = "".join(f"[{turn['role']}]{turn['content']}" for turn in turns[4:])
    assert prompt_of(actor, PATH, body | {"truncation": "auto"}) == f"[system]Be brief.{kept}"


def test_truncation_keeps_the_question_and_each_result_with_its_call(actor):
    items = [{"role": "user", "content": "Go"}]
    for name in "abcd":
        items.append({"type": "function_call", "call_id": name, "name": name, "arguments": "{}"})
        items.append({"type": "function_call_output", "call_id": name, "output": name * 900})
    expected = f"[user]Go[assistant]c{{}}[tool]{'c' * 900}[assistant]d{{}}[tool]{'d' * 900}"
    assert prompt_of(actor, PATH, {"input": items, "truncation": "auto"}) == expected
    assert prompt_of(actor, PATH, {"input": "a" * 3000 + "z", "truncation": "auto"}) == "a" * (CONTEXT - 2) + "z"


def test_an_unfinished_message_is_continued(actor):
    items = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hel", "status": "incomplete"}]
    reply = actor.json(PATH, {"input": items, "enable_response_messages": True, "max_output_tokens": 1})
    [prompt], [output] = reply["input_messages"], reply["output_messages"]
    assert (prompt["message"], len(prompt["tokens"]), len(output["tokens"])) == ("[user]Hi[assistant]Hel", 22, 1)


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"background": True, "store": False}, "background", "when `store` is true"),
        ({"background": True, "temperature": -1}, "temperature", "must be"),
        ({"conversation": "conv_a"}, "conversation", "Use previous_response_id"),
        ({"prompt": {"id": "a"}}, "prompt", "not supported"),
        ({"previous_input_messages": [{}]}, "previous_input_messages", "not supported"),
        ({"tools": [{"type": "file_search"}]}, "tools", "no built-in ones, got 'file_search'"),
        ({"tools": [{"type": "function"}]}, "tools", "has no name"),
        ({"tools": [FILES, READ | {"name": "files__read"}]}, "tools", "both be called 'files__read'"),
        ({"tools": [FILES | {"name": "a" * 257}]}, "tools", "1 to 256 characters"),
        ({"tools": [EDIT], "tool_choice": {"type": "custom", "name": "a"}}, "tool_choice", "not in tools"),
    ],
)
def test_what_cannot_be_done_is_refused(actor, fields, param, message):
    error = actor.json(PATH, {"input": "Hi"} | fields, 400)["error"]
    assert error["param"] == param and message in error["message"]
