"""/v1/completions and /generate on SmolLM2, through the openai client, against transformers."""

import base64
import io
import json
import zipfile

import numpy as np
import openai
import pytest
import torch
from safetensors.torch import save
from support import embed, reference_greedy, reference_logits

TEXT = "The capital of France is"
GREEDY = {"model": "smol", "temperature": 0, "max_tokens": 6}


@pytest.fixture(scope="module")
def ids(smol_tokenizer):
    return smol_tokenizer.encode(TEXT)


@pytest.fixture(scope="module")
def expected(smol, smol_tokenizer, ids):
    return smol_tokenizer.decode(reference_greedy(smol, ids, 6))


def torch_saved(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    return base64.b64encode(buffer.getvalue()).decode()


def test_text_ids_and_lists_of_them(client, ids, expected):
    for prompt, count in [(TEXT, 1), (ids, 1), ([TEXT, TEXT], 2), ([ids] * 3, 3)]:
        reply = client.completions.create(prompt=prompt, **GREEDY)
        assert [(c.index, c.text, c.finish_reason) for c in reply.choices] == [
            (n, expected, "length") for n in range(count)
        ]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5 * count, 6 * count)
    assert (reply.object, reply.model, reply.id[:5]) == ("text_completion", "smol", "cmpl-")


def test_streamed_and_whole_agree(client):
    options = {
        "model": "alias",
        "prompt": ["🙂🙂🙂", TEXT],
        "n": 2,
        "seed": 3,
        "logprobs": 2,
        "echo": True,
        "stop": [". T"],
    }
    whole = client.completions.create(**options)
    *chunks, last = client.completions.create(**options, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert choice.text.startswith(options["prompt"][choice.index // 2])
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        for name in ("tokens", "text_offset"):
            assert [value for part in parts for value in getattr(part.logprobs, name)] == getattr(choice.logprobs, name)


def test_echo_scores_a_text_as_transformers_does(client, smol, ids):
    reply = client.completions.create(model="smol", prompt=ids, max_tokens=0, echo=True, logprobs=1)
    [choice], logprobs = reply.choices, reference_logits(smol, ids).log_softmax(-1)
    assert (choice.text, reply.usage.completion_tokens) == (TEXT, 0)
    assert choice.logprobs.tokens == ["The", " capital", " of", " France", " is"]
    assert choice.logprobs.text_offset == [0, 3, 11, 14, 21]
    assert (choice.logprobs.token_logprobs[0], choice.logprobs.top_logprobs[0]) == (None, None)
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(logprobs[range(4), ids[1:]].tolist(), abs=1e-3)
    best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
    assert best == pytest.approx(logprobs[:4].amax(1).tolist(), abs=1e-3)


def test_best_of_and_extra_fields(server, ids):
    body = {"prompt": TEXT, "seed": 1, "max_tokens": 5, "logprobs": 0, "ignore_eos": True, "made_up_field": 1}
    every = server.json("/v1/completions", body | {"n": 4})["choices"]
    [best] = server.json("/v1/completions", body | {"best_of": 4})["choices"]
    assert best["text"] == max(every, key=lambda choice: sum(choice["logprobs"]["token_logprobs"]))["text"]

    extra = {
        "allowed_token_ids": [7],
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "prompt_logprobs": 0,
    }
    [choice] = server.json("/v1/completions", body | extra | {"truncate_prompt_tokens": 3, "max_tokens": None})[
        "choices"
    ]
    assert (choice["token_ids"], choice["prompt_token_ids"]) == ([7] * 16, ids[-3:])
    assert choice["logprobs"]["tokens"][0] == "token_id:7"
    assert [position and list(position) for position in choice["prompt_logprobs"]] == [
        None,
        *([str(t)] for t in ids[-2:]),
    ]


def test_continuous_usage_and_request_ids(server):
    options = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}, "request_id": "mine"}
    chunks = server.events("/v1/completions", GREEDY | {"prompt": TEXT} | options)
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and counts[-1] == 6
    assert {chunk["id"] for chunk in chunks} == {"cmpl-mine"}
    _, headers, data = server.request(
        "/v1/completions", GREEDY | {"prompt": TEXT}, {"X-Request-Id": "h", "x-api-key": server.key}
    )
    assert (json.loads(data)["id"], headers["X-Request-Id"]) == ("cmpl-h", "h")


def test_prompt_embeds_in_every_encoding(client, server, smol, ids, expected):
    tensor = embed(smol, ids)
    forms = [tensor.tolist(), torch_saved(tensor), torch_saved(tensor[None].double())]
    forms.append(base64.b64encode(save({"any name": tensor.detach()})).decode())
    for form in forms:
        assert (
            client.completions.create(prompt="", extra_body={"prompt_embeds": form}, **GREEDY).choices[0].text
            == expected
        )
    reply = client.completions.create(prompt=TEXT, extra_body={"prompt_embeds": forms}, **GREEDY)
    assert [choice.text for choice in reply.choices] == [expected] * 5
    assert server.json("/generate", GREEDY | {"prompt_embeds": forms[1], "prompt": TEXT}) == {
        "text": [expected, TEXT + expected]
    }


def test_embeddings_add_nothing_to_a_prompts_text(server, smol, smol_tokenizer, ids):
    embeds = torch_saved(embed(smol, ids))
    reply = server.json("/v1/completions", {"prompt_embeds": embeds, "max_tokens": 1, "return_prompt_text": True})
    assert reply["choices"][0]["prompt_text"] == ""
    items = [{"role": "user", "content": [{"type": "prompt_embeds", "data": embeds}]}]
    reply = server.json("/v1/responses", {"input": items, "max_output_tokens": 1, "enable_response_messages": True})
    without = [{"role": "user", "content": ""}]
    around = smol_tokenizer.apply_chat_template(without, add_generation_prompt=True, tokenize=False)
    assert reply["input_messages"][0]["message"] == around


class TakesMemory:
    def __reduce__(self):
        return bytearray, (1 << 40,)


def compressed(tensor):
    with zipfile.ZipFile(io.BytesIO(base64.b64decode(torch_saved(tensor)))) as source, io.BytesIO() as out:
        with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as target:
            for name in source.namelist():
                target.writestr(name, source.read(name))
        return base64.b64encode(out.getvalue()).decode()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [[0.0] * 5], "got shape [1, 5]"),
        (lambda: [[0.0] * 576, [0.0]], "not lists of one length"),
        (lambda: [[float("nan")] * 576], "NaN"),
        (lambda: "not base64!", "could not be read"),
        (lambda: torch_saved(torch.ones(2, 576, dtype=torch.long)), "LongStorage"),
        (lambda: torch_saved(torch.ones(2, 576).to_sparse()), "it uses"),
        (lambda: torch_saved({"a": torch.ones(2, 576)}), "holds a dict"),
        (lambda: torch_saved(torch.ones(1, 576).expand(10**9, 576)), "expanded"),
        (lambda: torch_saved(TakesMemory()), "bytearray"),
        (lambda: compressed(torch.zeros(400, 576)), "more data than it holds"),
        (lambda: torch_saved(torch.ones(2, 576), _use_new_zipfile_serialization=False), "could not be read"),
    ],
)
def test_bad_embeds_get_400(server, make, message):
    error = server.json("/v1/completions", {"prompt_embeds": make()}, status=400)["error"]
    assert error["param"] == "prompt_embeds" and message in error["message"]


def test_generate_streams_cumulative_objects_ended_by_nul(server, expected):
    *objects, rest = server.request("/generate", GREEDY | {"prompt": TEXT, "stream": True})[2].split(b"\0")
    texts = [json.loads(each)["text"][0] for each in objects]
    assert (texts[-1], rest) == (TEXT + expected, b"")
    assert all(texts[-1].startswith(text) for text in texts)


def test_structured_output_in_old_and_new_fields(client):
    for extra in (
        {"guided_choice": ["Lyon", "Nice"]},
        {"structured_outputs": {"regex": "Lyon|Nice"}},
        {"guided_grammar": 'root ::= "Nice"'},
    ):
        assert client.completions.create(prompt=TEXT, extra_body=extra, **GREEDY).choices[0].text in ("Lyon", "Nice")


def test_embeddings_of_a_generating_model(client, server, smol, ids):
    state = smol.model(torch.tensor([ids])).last_hidden_state[0, -1].detach()
    reply = client.embeddings.create(model="smol", input=[TEXT, "Hi"])  # the client asks for base64
    np.testing.assert_allclose(reply.data[0].embedding, state / state.norm(), atol=1e-4)
    assert ([each.index for each in reply.data], reply.usage.prompt_tokens) == ([0, 1], 6)
    short = client.embeddings.create(model="smol", input=ids, dimensions=8, encoding_format="float").data[0].embedding
    np.testing.assert_allclose(short, state[:8] / state[:8].norm(), atol=1e-4)
    assert (
        len(server.json("/v1/embeddings", {"messages": [{"role": "user", "content": "Hi"}]})["data"][0]["embedding"])
        == 576
    )


def test_pooling_gives_the_embedding_and_refuses_other_tasks(server, smol, ids):
    state = smol.model(torch.tensor([ids])).last_hidden_state[0, -1].detach()
    [item] = server.json("/pooling", {"input": TEXT, "task": "embed"})["data"]
    np.testing.assert_allclose(item["data"], state / state.norm(), atol=1e-4)
    status, _, data = server.request("/pooling", {"input": TEXT, "task": "classify"})
    assert status == 400 and b"no head for the task classify" in data


def test_the_client_understands_refusals(client):
    with pytest.raises(openai.NotFoundError, match="'gpt-9' does not exist"):
        client.completions.create(model="gpt-9", prompt="Hi")
    with pytest.raises(openai.BadRequestError, match="maximum context length is 512") as caught:
        client.completions.create(model="smol", prompt="Hi", max_tokens=512, stream=True)
    assert (caught.value.param, caught.value.type) == ("max_tokens", "BadRequestError")
    impossible = {"allowed_token_ids": [2], "min_tokens": 1}
    with pytest.raises(openai.APIError, match="rule out every token"):
        list(client.completions.create(model="smol", prompt="Hi", stream=True, extra_body=impossible))


def test_models_and_tokens(client, server, smol_tokenizer, ids):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [("smol", 512), ("alias", 512)]
    assert client.models.retrieve("alias").id == "alias"
    reply = server.json("/tokenize", {"prompt": TEXT, "return_token_strs": True})
    assert reply == {"count": 5, "max_model_len": 512, "tokens": ids, "token_strs": smol_tokenizer.tokenize(TEXT)}
    messages = [{"role": "user", "content": "Hi"}]
    expected = smol_tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert server.json("/tokenize", {"messages": messages})["tokens"] == expected
    assert server.json("/detokenize", {"tokens": ids}) == {"prompt": TEXT}


def test_truncation_leaves_room_for_the_output(server):
    body = {"prompt": [5] * 600, "max_tokens": 500, "truncate_prompt_tokens": -1, "allowed_token_ids": [2]}
    assert server.json("/v1/completions", body)["usage"]["prompt_tokens"] == 12
