"""Images through each protocol, and the real SmolVLM against transformers."""

import base64
import json
import os
import signal
import subprocess
import sys

import anthropic
import openai
import PIL.Image
import PIL.ImageDraw
import psutil
import pytest
import torch
from models.test_encoders import needs_network
from servers import serving
from support import greedy, start, tokens_of
from transformers import AutoModelForImageTextToText, AutoProcessor
from vision_models import IMAGE, TEMPLATE, data_url, image_part, noise, save_seeing, saved

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PICTURE = noise(56, 40)
URL = data_url(PICTURE)
MESSAGES = [{"role": "user", "content": [{"type": "text", "text": "What is "}, image_part(URL)]}]
CALL = {"id": "call", "type": "function", "function": {"name": "look", "arguments": "{}"}}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return save_seeing(tmp_path_factory.mktemp("seeing"), "qwen3.5")


@pytest.fixture(scope="module")
def server(seeing):
    with serving(seeing.folder, "--served-model-name", "m", "--trust-request-chat-template") as running:
        yield running


def answer(seeing, before, after="\n[assistant]", count=8):
    """Return transformers' prompt and its greedy text."""
    inputs, tokens = seeing.inputs(before + seeing.placeholder + after, [PICTURE], add_special_tokens=False), []
    while len(tokens) < count:
        tokens.append(int(seeing.logits(inputs, tokens)[-1].argmax()))
    return inputs["input_ids"][0].tolist(), tokens


def chat(server, messages=MESSAGES, status=200, **more):
    body = {"messages": messages, "temperature": 0, "max_tokens": 8, "return_token_ids": True, "ignore_eos": True}
    return server.json("/v1/chat/completions", body | more, status)


def test_the_three_protocols_see_the_same(server, seeing):
    prompt, tokens = answer(seeing, "[user]\nWhat is ")
    reply = chat(server)
    assert (reply["prompt_token_ids"], reply["choices"][0]["token_ids"]) == (prompt, tokens)
    assert server.json("/tokenize", {"messages": MESSAGES})["tokens"] == prompt
    text = reply["choices"][0]["message"]["content"]

    parts = [{"type": "input_text", "text": "What is "}, {"type": "input_image", "image_url": URL, "detail": "auto"}]
    response = openai.OpenAI(base_url=server.url + "/v1", api_key="none").responses.create(
        model="m", input=[{"role": "user", "content": parts}], temperature=0, max_output_tokens=8, truncation="auto"
    )
    assert (response.output_text, response.usage.input_tokens) == (text, len(prompt))

    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(saved(PICTURE)).decode()}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "What is "}, {"type": "image", "source": source}]}
    ]
    client = anthropic.Anthropic(base_url=server.url, api_key="none")
    message = client.messages.create(model="m", messages=messages, max_tokens=8, extra_body={"temperature": 0})
    assert message.content[0].text == text
    assert client.messages.count_tokens(model="m", messages=messages).input_tokens == len(prompt)
    assert server.metric("mm_cache_hits_total") >= 3


def test_a_tools_image_reaches_the_model(server, seeing):
    prompt, _ = answer(seeing, "[user]\nGo\n[assistant]\n\n[tool]\n", count=0)
    history = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "", "tool_calls": [CALL]}]
    history.append({"role": "tool", "tool_call_id": "call", "content": [image_part(URL)]})
    assert chat(server, history)["prompt_token_ids"] == prompt

    items = [history[0], {"type": "function_call", "call_id": "call", "name": "look", "arguments": "{}"}]
    items.append(
        {"type": "function_call_output", "call_id": "call", "output": [{"type": "input_image", "image_url": URL}]}
    )
    assert server.json("/v1/responses", {"input": items, "max_output_tokens": 1})["usage"]["input_tokens"] == len(
        prompt
    )

    result = {
        "type": "tool_result",
        "tool_use_id": "call",
        "content": [{"type": "image", "source": {"type": "url", "url": URL}}],
    }
    turns = [history[0], {"role": "assistant", "content": [{"type": "tool_use", "id": "call", "name": "look"}]}]
    body = {"model": "m", "messages": [*turns, {"role": "user", "content": [result]}]}
    assert server.json("/v1/messages/count_tokens", body)["input_tokens"] == len(prompt)


def test_an_image_stays_in_the_text_where_a_template_would_lose_it(server, seeing):
    only_text = TEMPLATE.replace("PLACEHOLDER", "")
    prompt, _ = answer(seeing, "[user]\nWhat is \n", count=0)
    assert chat(server, chat_template=only_text)["prompt_token_ids"] == prompt


def test_text_that_spells_an_image_stays_text(server):
    messages = [{"role": "user", "content": ["What is <|image_pad|>", image_part(URL)]}]
    token_ids = chat(server, messages)["prompt_token_ids"]
    assert (token_ids.count(IMAGE), len(token_ids)) == (35, len(chat(server)["prompt_token_ids"]) + 13)


def test_a_requests_options(server):
    assert chat(server, mm_processor_kwargs={"max_pixels": 640, "fps": 2})["prompt_token_ids"].count(IMAGE) == 6
    refusal = chat(server, status=400, mm_processor_kwargs={"size": {"shortest_edge": 10**9}})
    assert "--trust-request-mm-kwargs" in refusal["error"]["message"]
    for part in (image_part(7), image_part(None), {"type": "input_audio", "input_audio": {}}, image_part("data:,")):
        chat(server, [{"role": "user", "content": [part]}], status=400)
    # A router passes the prefill server's ids on, and those alone have no picture.
    own = chat(server)
    passed_on = chat(server, kv_transfer_params={"prompt_token_ids": own["prompt_token_ids"]})
    assert passed_on["choices"] == own["choices"]


def test_a_stream_goes_on_when_its_engine_is_killed(server):
    body = {"messages": MESSAGES, "temperature": 0, "max_tokens": 300, "extra_body": {"ignore_eos": True}}
    client = openai.OpenAI(base_url=server.url + "/v1", api_key="none")
    expected = client.chat.completions.create(model="m", **body).choices[0].message.content
    stream = client.chat.completions.create(model="m", stream=True, **body)
    pieces = [next(stream).choices[0].delta.content]
    [engine] = [each for each in psutil.Process(server.process.pid).children() if "engine" in " ".join(each.cmdline())]
    os.kill(engine.pid, signal.SIGKILL)
    assert "".join(pieces + [chunk.choices[0].delta.content or "" for chunk in stream]) == expected
    assert sum(each.value for each in server.samples() if each.name.endswith("engine_restarts_total")) == 1


def test_a_batch_file_with_an_image(seeing, tmp_path):
    body = {"messages": MESSAGES, "temperature": 0, "max_tokens": 8, "return_token_ids": True, "ignore_eos": True}
    (tmp_path / "in").write_text(json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": body}))
    files = ["-i", tmp_path / "in", "-o", tmp_path / "out", "--dtype", "float32", "--kv-cache-memory-bytes", "64M"]
    subprocess.run([sys.executable, "-m", "tokenmill", "run-batch", "--model", seeing.folder, *files], check=True)
    [choice] = json.loads((tmp_path / "out").read_text())["response"]["body"]["choices"]
    assert choice["token_ids"] == answer(seeing, "[user]\nWhat is ")[1]


@pytest.mark.slow
def test_each_replica_gets_the_images_that_it_needs(seeing, monkeypatch):
    monkeypatch.setenv("TOKENMILL_SHARE_GPUS", "1")
    llm = start(seeing.folder, skip_tokenizer_init=False, data_parallel_size=2, mm_processor_cache_gb=0)
    other = [{"role": "user", "content": [image_part(data_url(noise(16, 16)))]}]
    for _ in range(2):  # in between, the image is forgotten
        assert tokens_of(llm.chat([MESSAGES] * 8, greedy(8))) == [answer(seeing, "[user]\nWhat is ")[1]] * 8
        llm.chat(other, greedy(1))
    llm.llm_engine.shutdown()


def drawing(shape, colour):
    picture = PIL.Image.new("RGB", (400, 100), "white")
    getattr(PIL.ImageDraw.Draw(picture), shape)((160, 10, 240, 90), fill=colour)
    return picture


@needs_network
@pytest.mark.slow
def test_the_real_smolvlm():
    processor = AutoProcessor.from_pretrained(SMOLVLM)
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    circle, square = drawing("ellipse", "red"), drawing("rectangle", "blue")

    def expected(pictures, question, **options):
        content = [{"type": "image"}] * len(pictures) + [{"type": "text", "text": question}]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        inputs = processor(text=text, images=[pictures], return_tensors="pt", **options)
        return model.generate(**inputs, max_new_tokens=10, do_sample=False)[0].tolist()

    def messages(pictures, question):
        return [{"role": "user", "content": [*(image_part(data_url(each)) for each in pictures), question]}]

    tiled = [circle], "What colour is the shape?"
    four_tiles, llm = {"size": {"longest_edge": 1024}}, start(SMOLVLM, skip_tokenizer_init=False)
    [result] = llm.chat(messages(*tiled), greedy(10, ignore_eos=False), mm_processor_kwargs=four_tiles)
    assert result.prompt_token_ids + result.outputs[0].token_ids == expected(*tiled, **four_tiles)
    assert "red" in result.outputs[0].text.lower()
    both, whole = ([square, circle], "Describe the first picture."), {"do_image_splitting": False}
    with serving(SMOLVLM) as server:
        reply = chat(server, messages(*both), mm_processor_kwargs=whole, max_tokens=10, ignore_eos=False)
    assert reply["prompt_token_ids"] + reply["choices"][0]["token_ids"] == expected(*both, **whole)
