"""Tokens in and tokens out, rendering, and what a choice tells a trainer: against transformers and TRL's client."""

import base64
import io
import json
import os
import pickle
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient
from prometheus_client import CollectorRegistry
from servers import serving
from support import random_ids, save_lora
from vision_models import IMAGE, data_url, image_part, noise, save_seeing

from tokenmill.server.app import make_app
from tokenmill.settings.server import ServerArgs

GENERATE = "/inference/v1/generate"
RENDER = "/v1/chat/completions/render"
PROMPT = [token % 250 + 3 for token in random_ids(12, seed=0)]
SIZES = [(56, 40), (24, 32)]
PICTURES = [noise(*size) for size in SIZES]
MESSAGES = [{"role": "user", "content": [image_part(data_url(picture)) for picture in PICTURES]}]
HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"top_k": 1, "max_tokens": 5, "ignore_eos": True}  # a server that returns masks refuses a temperature of 0
DRAWN = {"n": 2, "top_k": 4, "seed": 3, "max_tokens": 6, "ignore_eos": True, "logprobs": 2}

TRL_PROGRAM = """
import json, sys
from types import SimpleNamespace
from trl.generation.vllm_client import VLLMClient
from trl.generation.vllm_generation import VLLMGeneration
import numpy as np, PIL.Image

url, image_token, sizes, prompts = json.loads(sys.argv[1])
pictures = [np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8) for width, height in sizes]
client = VLLMClient(url)
trainer = SimpleNamespace(model=SimpleNamespace(config=SimpleNamespace(image_token_id=image_token)))
features = client.image_features([list(map(PIL.Image.fromarray, pictures)), None])
features = [VLLMGeneration._place_features(trainer, *pair) for pair in zip(features, prompts)]
options = {"n": 2, "top_k": 4, "max_tokens": 4, "generation_kwargs": {"ignore_eos": True, "seed": 0}}
print(json.dumps(client.generate(prompts, features, return_sampling_mask=True, **options)))
"""


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return save_seeing(tmp_path_factory.mktemp("seeing"), "qwen3-vl-moe")


@pytest.fixture(scope="module")
def adapted(seeing):
    return save_lora(seeing.folder / "adapter", seeing.model, target_modules=["q_proj", "v_proj"])


@pytest.fixture(scope="module")
def server(seeing, adapted):
    flags = ["--return-sampling-mask", "--enable-return-routed-experts", "--served-model-name", "m"]
    flags += ["--enable-lora", "--lora-modules", f"tuned={seeing.folder / 'adapter'}"]
    flags += ["--override-generation-config.repetition_penalty", "1.9"]
    with serving(seeing.folder, *flags, env={"VLLM_SERVER_DEV_MODE": "1"}) as running:
        yield running


@pytest.fixture(scope="module")
def rendered(server):
    return server.json(RENDER, {"messages": MESSAGES, **GREEDY})


def text_inputs(token_ids):
    return {"input_ids": torch.tensor([token_ids])}


def reference_logprobs(seeing, inputs, output_ids, model=None):
    """Return the distribution from which each output token was drawn."""
    return seeing.logits(inputs, output_ids[:-1], model)[-len(output_ids) :].log_softmax(-1)


def reference_routes(seeing, token_ids):
    """Return each token's experts in each layer, sorted."""
    chosen = []
    gates = [layer.mlp.gate for layer in seeing.model.model.language_model.layers]
    hooks = [gate.register_forward_hook(lambda _, __, out: chosen.append(out[-1])) for gate in gates]
    seeing.logits(text_inputs(token_ids))
    for hook in hooks:
        hook.remove()
    return torch.stack(chosen, 1).sort().values.numpy()


def routes_of(choice):
    return np.sort(np.load(io.BytesIO(base64.b64decode(choice["routed_experts"]))))


def refusal(server, path, body, status=400):
    return server.json(path, body, status)["error"]["message"]


@pytest.mark.parametrize("model", ["m", "tuned"])
def test_tokens_come_with_transformers_logprobs_and_no_penalty_of_the_models(server, seeing, adapted, model):
    body = {"model": model, "token_ids": PROMPT, "sampling_params": DRAWN | {"prompt_logprobs": 0}, "request_id": "a"}
    reply = server.json(GENERATE, body)
    reference = adapted if model == "tuned" else None
    assert (reply["request_id"], reply["model"], reply["usage"]["total_tokens"]) == ("generate-tokens-a", model, 24)
    assert [choice["index"] for choice in reply["choices"]] == [0, 1]
    for choice in reply["choices"]:
        expected = reference_logprobs(seeing, text_inputs(PROMPT), choice["token_ids"], reference)
        positions = zip(choice["token_ids"], choice["logprobs"]["content"], choice["sampling_mask"], strict=True)
        for row, (token_id, entry, mask) in zip(expected, positions, strict=True):
            likeliest = row.topk(4).indices.tolist()
            assert sorted(mask) == sorted(likeliest)
            assert (entry["token_id"], entry["rank"]) == (token_id, likeliest.index(token_id) + 1)
            assert entry["logprob"] == pytest.approx(float(row[token_id]), abs=1e-3)
            assert [top["token_id"] for top in entry["top_logprobs"]] == [*dict.fromkeys([token_id, *likeliest[:2]])]
    expected = reference_logprobs(seeing, text_inputs(PROMPT[:-1]), PROMPT[-1:], reference)[0, PROMPT[-1]]
    assert reply["prompt_logprobs"][-1][str(PROMPT[-1])]["logprob"] == pytest.approx(float(expected), abs=1e-3)


def test_a_stream_adds_up_to_the_whole_reply(server):
    body = {"token_ids": PROMPT, "sampling_params": DRAWN, "return_token_ids": True}
    whole = server.json(GENERATE, body)
    *chunks, last = server.events(GENERATE, body | {"stream_options": {"include_usage": True}})
    assert [chunk.get("prompt_token_ids") for chunk in chunks] == [PROMPT] + [None] * (len(chunks) - 1)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 12)
    for choice in whole["choices"]:
        pieces = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == choice["index"]]
        for name in ("token_ids", "sampling_mask"):
            assert [item for piece in pieces for item in piece[name]] == choice[name]
        assert [entry["token_id"] for piece in pieces for entry in piece["logprobs"]["content"]] == choice["token_ids"]
        for name in ("finish_reason", "weight_versions", "routed_experts"):
            assert choice[name]
            assert [piece[name] for piece in pieces] == [None] * (len(pieces) - 1) + [choice[name]]


def test_trl_generates_from_its_own_tokens_and_the_servers_features(server, seeing):
    text = f"Compare {seeing.placeholder} with {seeing.placeholder}."
    all_inputs = [seeing.inputs(text, PICTURES), text_inputs(PROMPT)]
    prompts = [inputs["input_ids"][0].tolist() for inputs in all_inputs]
    arguments = json.dumps([server.url, IMAGE, SIZES, prompts])
    command = [sys.executable, "-m", "tokenmill", "run", "-c", TRL_PROGRAM, arguments]
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | quiet, check=False)
    assert done.returncode == 0, done.stderr
    output = json.loads(done.stdout.splitlines()[-1])
    assert len(output["completion_ids"]) == 4
    for index, token_ids in enumerate(output["completion_ids"]):
        expected = reference_logprobs(seeing, all_inputs[index // 2], token_ids)
        assert output["logprob_token_ids"][index] == [[token_id] for token_id in token_ids]
        np.testing.assert_allclose(output["logprobs"][index], expected[range(4), token_ids][:, None], atol=1e-3)
        assert list(map(set, output["sampling_mask"][index])) == list(map(set, expected.topk(4).indices.tolist()))


@pytest.mark.parametrize("more", [{}, {"mm_processor_kwargs": {"max_pixels": 256}}, {"model": "tuned"}])
def test_a_rendered_chat_with_images_gives_the_chats_tokens(server, more):
    body = {"messages": MESSAGES, "return_token_ids": True, "top_k": 8, "seed": 1, "max_tokens": 12} | more
    chat = server.json("/v1/chat/completions", body)
    request = server.json(RENDER, body)
    assert request["sampling_params"] == {"max_tokens": 12, "repetition_penalty": 1.9, "seed": 1, "top_k": 8}
    reply = server.json(GENERATE, request)
    assert reply["prompt_token_ids"] == request["token_ids"] == chat["prompt_token_ids"]
    assert reply["choices"][0]["token_ids"] == chat["choices"][0]["token_ids"]
    placeholders = reply["mm_placeholders"]["image"]
    covered = [at for each in placeholders for at in range(each["offset"], each["offset"] + each["length"])]
    assert len(placeholders) == 2
    assert covered == [at for at, token in enumerate(request["token_ids"]) if token == IMAGE]


CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Oslo"]}}, "required": ["city"]}
TOOLS = [{"function": {"name": "weather", "parameters": CITY, "strict": True}}]
ANSWERING = {"messages": [*HELLO, {"role": "assistant", "content": "<think>Hm.</think>"}]}
ANSWERING |= {"continue_final_message": True, "add_generation_prompt": False}


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 2, "stop": ["e"], "logit_bias": {"7": 500, "8": 100}, "truncate_prompt_tokens": 9},
        {"use_beam_search": True, "n": 2},
        {"repetition_detection": {"max_pattern_size": 1, "min_count": 3}, "allowed_token_ids": [70]},
        ANSWERING | {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}},
        ANSWERING | {"tools": TOOLS, "tool_choice": "required"},
    ],
    ids=["sampling", "beams", "repetition", "schema", "forced call"],
)
def test_whatever_shapes_a_chat_shapes_its_rendered_request(quick_server, fields):
    body = {"messages": HELLO, "seed": 1, "return_token_ids": True} | fields
    chat = quick_server.json("/v1/chat/completions", body)
    reply = quick_server.json(GENERATE, quick_server.json(RENDER, body))
    assert reply["prompt_token_ids"] == chat["prompt_token_ids"]
    assert [each["token_ids"] for each in reply["choices"]] == [each["token_ids"] for each in chat["choices"]]


def test_a_rendered_chat_keeps_the_grammar_of_its_optional_calls(quick_server, smol_tokenizer):
    [bracket] = smol_tokenizer.encode("<")  # it starts a call, and does not fit the pattern
    body = ANSWERING | {"tools": TOOLS, "guided_regex": "[ab]+", "logit_bias": {bracket: 100}, "seed": 1}
    [chat] = quick_server.json("/v1/chat/completions", body | {"return_token_ids": True})["choices"]
    request = quick_server.json(RENDER, body)
    assert request["parse_context"]["tools"][0]["function"]["strict"]
    assert quick_server.json(GENERATE, request)["choices"][0]["token_ids"] == chat["token_ids"]
    assert quick_server.json(GENERATE, request | {"parse_context": None})["choices"][0]["token_ids"][0] != bracket
    assert chat["token_ids"][0] == bracket


def test_each_prompt_of_a_completion_is_rendered(server):
    body = {"prompt": ["One", "Number two"], "top_k": 8, "seed": 1, "return_token_ids": True}
    requests = server.json("/v1/completions/render", body | {"request_id": "a"})
    assert [request["request_id"] for request in requests] == ["cmpl-a-0", "cmpl-a-1"]
    for request, choice in zip(requests, server.json("/v1/completions", body)["choices"], strict=True):
        assert request["token_ids"] == choice["prompt_token_ids"]
        assert server.json(GENERATE, request)["choices"][0]["token_ids"] == choice["token_ids"]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("path", "prompt"), [("/v1/completions", {"prompt": "Hello"}), ("/v1/chat/completions", {"messages": HELLO})]
)
def test_a_choice_has_its_experts_and_weight_versions(server, seeing, path, prompt, stream):
    version = f"{path} {stream}"
    server.json("/update_weight_version", {"new_version": version})
    body = prompt | GREEDY | {"return_token_ids": True}
    plain = server.json(path, body)
    [choice] = plain["choices"]
    token_ids = (plain.get("prompt_token_ids") or choice["prompt_token_ids"]) + choice["token_ids"]
    expected = reference_routes(seeing, token_ids[:-1])
    np.testing.assert_array_equal(routes_of(choice), expected)
    assert choice["weight_versions"] is None

    body |= {"return_weight_versions": True, "routed_experts_prompt_start": 3}
    [choice] = (server.events(path, body)[-1] if stream else server.json(path, body))["choices"]
    np.testing.assert_array_equal(routes_of(choice), expected[3:])
    assert choice["weight_versions"] == [{"version": version, "start": 0, "end": 5}]


def test_an_echo_alone_has_the_prompts_experts(server, seeing):
    [choice] = server.json("/v1/completions", {"prompt": PROMPT, "echo": True, "max_tokens": 0, "top_k": 1})["choices"]
    np.testing.assert_array_equal(routes_of(choice), reference_routes(seeing, PROMPT))


def test_an_output_ends_with_the_context(server):
    for sampling in (GREEDY, GREEDY | {"max_tokens": None}):
        [choice] = server.json(GENERATE, {"token_ids": [5] * 510, "sampling_params": sampling})["choices"]
        assert (len(choice["token_ids"]), choice["finish_reason"]) == (2, "length")
    assert "512" in refusal(server, GENERATE, {"token_ids": [5] * 512, "sampling_params": GREEDY})


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"sampling_params": {"temprature": 0}}, "Did you mean temperature?"),
        ({"sampling_params": {"trace_decode_token_ids": [5]}}, "trace_decode_token_ids"),
        ({"sampling_params": {"extra_args": {"a": 1}}}, "extra_args"),
        ({"sampling_params": {"n": 9}}, "--max-n"),
        ({"max_tokens": 3}, "Move it into sampling_params"),
        ({"tools": TOOLS}, "tools is not a field"),
        ({"content_parts": [{}]}, "content_parts"),
        ({"reasoning_ended": True}, "reasoning_ended"),
        ({"output_mode": "text"}, "output_mode"),
        ({"token_ids": []}, "token_ids is empty"),
        ({"token_ids": [10**6]}, "token_ids must be"),
    ],
)
def test_a_field_that_cannot_be_obeyed_is_named(quick_server, fields, cause):
    assert cause in refusal(quick_server, GENERATE, {"token_ids": [5], "sampling_params": {}} | fields)


def test_rendering_refuses_what_generating_would(quick_server):
    assert "--max-n" in refusal(quick_server, RENDER, {"messages": HELLO, "n": 9})
    assert "top_p" in refusal(quick_server, RENDER, {"messages": HELLO, "top_p": 2})
    assert "max_tokens" in refusal(quick_server, RENDER, {"messages": HELLO, "max_tokens": 10**6})
    assert "does not exist" in refusal(quick_server, RENDER, {"messages": HELLO, "model": "other"}, 404)
    assert "--max-prompts-per-request" in refusal(quick_server, "/v1/completions/render", {"prompt": ["a"] * 17})
    assert "no token ids" in refusal(quick_server, "/v1/completions/render", {"prompt_embeds": [[0.0] * 64]})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"kwargs_data": None}, "one item of kwargs_data"),
        ({"kwargs_data": {"image": [base64.b64encode(pickle.dumps({})).decode()] * 2}}, "Image 1 cannot be used"),
        ({"mm_placeholders": {"image": [{"offset": 0, "length": 1}] * 2}}, "mm_placeholders says otherwise"),
        ({"mm_placeholders": {"video": [{"offset": 0, "length": 1}]}}, "only images"),
        ({"mm_processor_kwargs": {"max_pixels": 256}}, "Expand the prompt"),
        ({"mm_processor_kwargs": {"size": {}}}, "--trust-request-mm-kwargs"),
    ],
)
def test_features_that_do_not_fit_are_refused(server, rendered, changes, cause):
    assert cause in refusal(server, GENERATE, rendered | {"features": rendered["features"] | changes})


@pytest.mark.parametrize(("flag", "dev_mode", "status"), [(None, "0", 403), (None, "1", 405), (False, "1", 403)])
def test_the_routes_need_their_flag_or_development_mode(monkeypatch, flag, dev_mode, status):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", dev_mode)
    service = SimpleNamespace(args=ServerArgs(enable_scale_out=flag, max_body_bytes=1000), frontend=Mock())
    client = TestClient(make_app(service, SimpleNamespace(registry=CollectorRegistry())))
    for path in (GENERATE, RENDER, "/v1/completions/render"):
        assert client.get(path).status_code == status  # which is how TRL asks
        if status == 403:
            assert "--enable-scale-out" in client.post(path, json={}).json()["error"]["message"]
