"""Sends a server a long mix of requests, and checks that it leaks no memory, file descriptors or blocks."""

import asyncio
import base64
import io
import json
import random
import re
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil
import torch
import uvloop
from PIL import Image

from soaking.setup import (
    CHAT,
    COMPLETIONS,
    HIDDEN_SIZE,
    Json,
    byte_tokenizer,
    cpu_s,
    engine_of,
    make_hybrid_model,
    make_model,
    serving,
)
from tokenmill.cli.bench.workload import WORDS

CONTEXT = 160
NUM_CLIENTS = 96
NUM_ROUNDS = 20
MAX_GROWTH_MIB = 4  # over the second half of the run; of 100,000 requests, that is 84 bytes each
ZERO_WHEN_IDLE = ("server_load", "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
TOOL = {"function": {"name": "f", "parameters": {"properties": {"x": {"type": "boolean"}}, "required": ["x"]}}}
# The cache is too small for the load, so that blocks are evicted and requests preempted. Steps are small, so that
# prompts are cut, and oneDNN, which keeps a kernel for each size of a product, has soon seen them all.
SERVER_FLAGS = f"""
--device cpu --max-model-len {CONTEXT} --max-num-seqs 96 --num-gpu-blocks-override 96
--max-num-batched-tokens 192 --async-scheduling --tool-call-parser hermes --reasoning-parser qwen3
--disable-uvicorn-access-log
"""
HYBRID_FLAGS = "--mm-processor-cache-gb 0.001"  # so that processed images are evicted too
NUM_COMMON_PICTURES = 8  # half of the pictures are one of these, and the others are new
# How often each kind of request is drawn.
KINDS = {
    "plain": 20, "n": 8, "best_of": 2, "beams": 1, "logprobs": 8, "penalties": 5, "stop": 10, "choice": 5, "regex": 2,
    "new grammar": 1, "tool": 3, "embeds": 8, "vector": 3, "bad": 10, "leaves stream": 6, "leaves waiting": 4,
    "leaves sending": 2,
}  # fmt: skip
CUT_PICTURE = {"url": "data:image/png;base64,iVBORw0KGgo="}
# A path, a body, and the status that it must get.
BAD_REQUESTS: list[tuple[str, Json | bytes, int]] = [
    (COMPLETIONS, b'{"prompt": "cut', 400),
    (COMPLETIONS, b"[" * 100, 400),
    (COMPLETIONS, {"prompt": "a", "top_p": 7}, 400),
    (COMPLETIONS, {"prompt": [10**6]}, 400),
    (COMPLETIONS, {"prompt": ["a", "b" * CONTEXT]}, 400),
    (COMPLETIONS, {"prompt": "a", "guided_regex": "("}, 400),
    (COMPLETIONS, {"prompt_embeds": "UEsDBA=="}, 400),
    (COMPLETIONS, {"prompt_embeds": [[1.0]]}, 400),
    (COMPLETIONS, {"prompt": "a", "model": "other"}, 404),
    (CHAT, {"messages": [{"content": 3}]}, 400),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": CUT_PICTURE}]}]}, 400),
    ("/nowhere", {}, 404),
]


@dataclass
class Call:
    kind: str
    path: str
    body: Json | bytes
    status: int = 200
    pattern: str | None = None  # that the text of a whole reply must match


def draw_call(rng: random.Random, has_images: bool) -> Call:
    [kind] = rng.choices(list(KINDS), list(KINDS.values()))
    # Few distinct words: on each thread, the tokenizers library keeps the first 10,000 that it meets.
    text = rng.choice(["", "A start that is shared. "]) + " ".join(rng.choices(WORDS, k=rng.randint(1, 3)))
    if kind == "bad":
        path, bad_body, status = rng.choice(BAD_REQUESTS)
        return Call(kind, path, bad_body, status=status)
    if kind == "vector":
        return Call(kind, "/v1/embeddings", {"input": [text, "b"]})
    is_chat = kind == "tool" or (kind not in ("embeds", "best_of") and rng.random() < 0.4)
    body: Json = {"prompt": text}
    if is_chat:
        pictures = [draw_picture(rng) for _ in range(rng.randint(0, 2))] if has_images else []
        content = [*pictures, {"type": "text", "text": text}] if pictures else text
        body = {"messages": [{"role": "user", "content": content}]}
    body |= {"max_tokens": rng.randint(1, 6), "stream": rng.random() < 0.4}
    call = Call(kind, CHAT if is_chat else COMPLETIONS, body)
    match kind:
        case "n":
            body["n"] = rng.randint(2, 3)
        case "best_of":
            body |= {"best_of": 2, "stream": False}
        case "beams":
            body |= {"use_beam_search": True, "n": 2, "temperature": 0, "stream": False}
        case "logprobs":
            body |= {"logprobs": True, "top_logprobs": 2} if is_chat else {"logprobs": 2, "echo": rng.random() < 0.3}
        case "penalties":
            body |= {"frequency_penalty": 1, "top_p": 0.9, "top_k": 20, "seed": rng.getrandbits(32)}
        case "stop":
            body |= {"stop": list("abcdefghijklmnopqrstuvwxyz0123456789"), "max_tokens": 12}
            call.pattern = "[^a-z0-9]*"
        case "choice":
            body |= {"guided_choice": ["yes", "no"], "max_tokens": 8}
            call.pattern = "yes|no"
        case "regex" | "new grammar":
            call.pattern = r"[0-9]{3}" if kind == "regex" else rng.randbytes(3).hex()
            body |= {"guided_regex": call.pattern, "max_tokens": 8}
        case "tool":
            body |= {"tools": [TOOL], "tool_choice": rng.choice(["auto", "required", TOOL])}
        case "embeds":
            body |= {"prompt": None, "prompt_embeds": draw_embeds(rng)}
        case "leaves stream" | "leaves waiting":
            body |= {"max_tokens": 64, "ignore_eos": True, "n": rng.randint(1, 2), "stream": kind == "leaves stream"}
    return call


def draw_picture(rng: random.Random) -> Json:
    """Return a part of a message. Its picture makes 1 to 12 tokens."""
    is_common = rng.random() < 0.5
    painter = random.Random(rng.randrange(NUM_COMMON_PICTURES)) if is_common else rng
    width = painter.randint(8, 32)
    height = painter.randint(8, 24)
    file = io.BytesIO()
    picture = Image.frombytes("RGB", (width, height), painter.randbytes(3 * width * height))
    picture.save(file, painter.choice(["PNG", "JPEG"]))
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def draw_embeds(rng: random.Random) -> list[list[float]] | str:
    num_tokens = rng.randint(1, 20)
    embeds = torch.full((num_tokens, HIDDEN_SIZE), rng.random())
    saved = io.BytesIO()
    torch.save(embeds, saved)
    as_base64 = base64.b64encode(saved.getvalue()).decode()
    return rng.choice([embeds.tolist(), as_base64])


async def send(session: aiohttp.ClientSession, port: int, call: Call, patience_s: float) -> None:
    """Raise if the reply is not what the call should get."""
    data = call.body if isinstance(call.body, bytes) else json.dumps(call.body).encode()
    if call.kind in ("leaves waiting", "leaves sending"):
        _, writer = await asyncio.open_connection("127.0.0.1", port)
        head = f"POST {call.path} HTTP/1.1\r\nHost: soak\r\nContent-Length: {len(data)}\r\n\r\n".encode()
        if call.kind == "leaves sending":
            data = data[:-5]
        writer.write(head + data)
        await asyncio.sleep(patience_s)
        writer.close()
        return
    async with session.post(call.path, data=data) as response:
        assert response.status == call.status, await response.text()
        if call.kind == "leaves stream":
            await response.content.readany()
            response.close()
        else:
            check_reply(call, await response.read())


def check_reply(call: Call, data: bytes) -> None:
    if call.status != 200 or isinstance(call.body, bytes):
        assert json.loads(data)["error"]["message"], data
    elif call.kind == "vector":
        assert [len(each["embedding"]) for each in json.loads(data)["data"]] == [HIDDEN_SIZE] * 2, data
    else:
        check_choices(call.body, call.pattern, data)


def check_choices(body: Json, pattern: str | None, data: bytes) -> None:
    events = [data]
    if body["stream"]:
        *events, done, _ = (event.removeprefix(b"data: ") for event in data.split(b"\n\n"))
        assert done == b"[DONE]", data
    chunks = [json.loads(event) for event in events]
    assert all("choices" in chunk for chunk in chunks), data
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    ended = [choice["index"] for choice in choices if choice["finish_reason"] in ("stop", "length", "tool_calls")]
    assert sorted(ended) == list(range(body.get("n", 1))), data
    if pattern is not None:
        assert re.fullmatch(pattern, "".join(map(text_of, choices))), data


def text_of(choice: Json) -> str:
    if "text" in choice:
        return choice["text"]
    message = choice["delta"] if "delta" in choice else choice["message"]
    return message.get("content") or ""


async def read_figures(session: aiohttp.ClientSession) -> dict[str, float]:
    async with session.get("/metrics") as metrics, session.get("/load") as load:
        samples = re.findall(r"^vllm:(\w+)\{.*\} (\S+)$", await metrics.text(), re.MULTILINE)
        figures = {name: float(value) for name, value in samples}
        return figures | await load.json()


async def run_round(port: int, calls: list[Call], rng: random.Random) -> tuple[list[str], dict[str, float]]:
    """Return what went wrong, and the server's metrics once it is idle."""
    faults = []
    remaining = iter(calls)

    async def client() -> None:
        for call in remaining:
            try:
                await send(session, port, call, rng.uniform(0, 0.05))
            except Exception as error:
                faults.append(f"{call}: {error!r}")

    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session:
        await asyncio.gather(*(client() for _ in range(NUM_CLIENTS)))
        for _ in range(100):  # the last aborts may be on their way
            await asyncio.sleep(0.1)
            figures = await read_figures(session)
            held = {name: figures[name] for name in ZERO_WHEN_IDLE}
            if not any(held.values()):
                return faults, figures
    faults.append(f"The idle server still holds {held}.")
    return faults, figures


def resource_usage(processes: dict[str, psutil.Process]) -> dict[str, float]:
    usage: dict[str, float] = {}
    for name, process in processes.items():
        memory = process.memory_info()
        own_bytes = memory.rss - memory.shared  # the system may take back pages of libraries, which would hide a leak
        usage[f"{name} MiB"] = round(own_bytes / 2**20, 1)
        usage[f"{name} descriptors"] = process.num_fds()
    return usage


def growth(history: list[dict[str, float]]) -> list[str]:
    """Compare the end with the first half, in which caches and thread pools fill."""
    faults = []
    for name, last in history[-1].items():
        before = max(usage[name] for usage in history[: len(history) // 2])
        allowance = MAX_GROWTH_MIB if name.endswith("MiB") else 0
        if last > before + allowance:
            faults.append(f"{name} grew from {before:g} to {last:g} in the second half.")
    return faults


def soak(folder: Path, num_requests: int, seed: int, is_hybrid: bool) -> list[str]:
    rng = random.Random(seed)
    log = folder / "server.log"
    counts = Counter[str]()
    history: list[dict[str, float]] = []
    flags = SERVER_FLAGS.split()
    if is_hybrid:
        make_hybrid_model(folder)
        flags += HYBRID_FLAGS.split()
    else:
        make_model(folder, byte_tokenizer())
    with serving(["serve", str(folder), *flags], log) as (front, port):
        engine = engine_of(front)
        began = time.monotonic()
        for index in range(1, NUM_ROUNDS + 1):
            num_calls = num_requests * index // NUM_ROUNDS - counts.total()
            calls = [draw_call(rng, has_images=is_hybrid) for _ in range(num_calls)]
            counts.update(call.kind for call in calls)
            faults, figures = uvloop.run(run_round(port, calls, rng))
            if not engine.is_running() or re.search("Traceback|ERROR", log.read_text()):
                faults.append(f"The server logged an error, or lost its engine:\n{log.read_text()[-3000:]}")
            if faults:
                return faults
            time.sleep(0.3)  # for the server to see that our connections have closed
            usage = resource_usage({"front": front, "engine": engine})
            history.append(usage)
            row = ", ".join(f"{name} {value:g}" for name, value in usage.items())
            print(f"{counts.total():7} requests, {time.monotonic() - began:4.0f} s: {row}, no block in use", flush=True)
        print(f"CPU time: front {cpu_s(front):.0f} s, engine {cpu_s(engine):.0f} s")
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    print(f"{figures['generation_tokens_total']:.0f} tokens, {figures['num_preemptions_total']:.0f} preemptions")
    if is_hybrid:
        print(f"{figures['mm_cache_queries_total']:.0f} images, {figures['mm_cache_hits_total']:.0f} of them cached")
    print(f"{figures['prefix_cache_hits_total']:.0f} tokens from the prefix cache")
    return growth(history)
