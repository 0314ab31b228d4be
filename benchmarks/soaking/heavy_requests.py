"""Requests that are heavy in one way each: at a large but usual size, at ten times that, and at the server's limits."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass

from soaking.setup import CHAT, COMPLETIONS, HIDDEN_SIZE, Json
from tokenmill.cli.bench.workload import WORDS

_MB = 10**6
_RUNAWAY = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
_QUESTION = [{"role": "user", "content": "Hi"}]


@dataclass(frozen=True)
class Heavy:
    name: str
    fields: Json
    statuses: tuple[int, ...] = (200,)
    path: str = COMPLETIONS
    num_copies: int = 1  # that are sent at once
    encoding: str = "utf-8"
    has_key: bool = True
    is_behind_proxy: bool = False
    max_pause_s: float = 0.25  # of any one process's processor time, so that a busy machine does not count
    max_memory_ratio: float = 20  # to the size of the requests and their replies

    def body(self) -> bytes:
        text = json.dumps({"max_tokens": 2} | self.fields, separators=(",", ":"), ensure_ascii=False)
        return text.encode(self.encoding)


def heavy_requests(vocab_size: int) -> Iterator[Heavy]:
    yield from _many_samples(vocab_size)
    yield from _long_texts()
    yield from _large_json()
    yield from _conversations()


def _many_samples(vocab_size: int) -> Iterator[Heavy]:
    for num_prompts, num_repeats in ((4, 1), (16, 10)):
        allowed = list(range(vocab_size)) * num_repeats
        fields: Json = {"prompt": ["Hi"] * num_prompts, "n": 128, "allowed_token_ids": allowed}
        yield Heavy(f"{num_prompts} prompts, n 128, {len(allowed):,} allowed ids", fields)
    for length, stream in ((1000, False), (1000, True), (10_000, False)):
        fields = {"prompt": _ids(length), "echo": True, "logprobs": 20, "n": 128, "stream": stream}
        yield Heavy(f"{length:,} ids, echo, 20 logprobs, n 128{', streamed' * stream}", fields)
    yield Heavy("n 128, 100 tokens, 20 logprobs", {"prompt": "Hi", "n": 128, "logprobs": 20, "max_tokens": 100})
    yield Heavy("30,000 ids, n 128", {"prompt": _ids(30_000), "n": 128})
    for num_copies in (12, 120):
        fields = {"prompt": ["Hi"] * 2048}
        yield Heavy(f"{num_copies} requests of 2,048 prompts", fields, (200, 429), num_copies=num_copies)
    for num_prompts in (256, 2048):
        fields = {"prompt": ["Hi"] * num_prompts, "bad_words": [f"{WORDS[0]}{index % 300:x}" for index in range(300)]}
        yield Heavy(f"{num_prompts:,} prompts, 300 bad words", fields)
    yield Heavy("2,048 prompts, 2,048 biases", {"prompt": ["Hi"] * 2048, "logit_bias": _biases(2048)})
    stops = [f"{index} {_text(1000)}" for index in range(256)]
    yield Heavy("2,048 prompts, 256 stop strings of 1 KB", {"prompt": ["Hi"] * 2048, "stop": stops})
    yield Heavy("2,048 embeddings", {"input": [_text(100)] * 2048}, path="/v1/embeddings")


def _long_texts() -> Iterator[Heavy]:
    for size in (2.2, 22, 60):
        text = _text(int(size * _MB))
        yield Heavy(f"a bad word of {size} MB", {"prompt": "Hi", "bad_words": [text]}, (400,))
        yield Heavy(f"a prompt of {size} MB", {"prompt": text}, (400,))
        yield Heavy(f"a prompt of {size} MB, truncated", {"prompt": text, "truncate_prompt_tokens": 5})
        yield Heavy(f"{size} MB to tokenize", {"prompt": text}, path="/tokenize")
        yield Heavy(f"one word of {size} MB to tokenize", {"prompt": "a" * len(text)}, (200, 400), "/tokenize")
    # One such character makes Python keep four bytes for each of the others, in memory that it fills in one call.
    fields = {"prompt": text + "\N{WATER WAVE}", "truncate_prompt_tokens": 5}
    yield Heavy("a prompt of 60 MB with an emoji", fields)
    yield Heavy("60 MB to /health, without a key", {"prompt": text}, (405,), "/health", has_key=False)


def _large_json() -> Iterator[Heavy]:
    for count in (100_000, 290_000, 1_000_000):
        fields: Json = {"prompt": "Hi", "logit_bias": _biases(count)}
        yield Heavy(f"{count:,} biases", fields, (400, 413))
        yield Heavy(f"{count:,} biases, behind the proxy", fields, (400, 413), is_behind_proxy=True)
    for size in (0, 30):
        fields = {"prompt": " " * size * _MB, "ignored": json.loads("[" * 200 + "]" * 200)}
        yield Heavy(f"{2 * size} MB of UTF-16, nested 200 deep", fields, (400,), encoding="utf-16")
    token_ids = _ids(7_900_000)
    yield Heavy("a prompt of 7,900,000 ids", {"prompt": token_ids}, (400,))
    yield Heavy("a prompt of 7,900,000 ids, behind the proxy", {"prompt": token_ids}, (400,), is_behind_proxy=True)
    yield Heavy("7,900,000 ids to detokenize", {"tokens": token_ids}, path="/detokenize")
    yield Heavy("10,000 rows of prompt_embeds", {"prompt_embeds": [[0.123456] * HIDDEN_SIZE] * 10_000})
    yield Heavy("a choice of 20,000 strings", {"prompt": "Hi", "guided_choice": list(map(str, range(20_000)))})


def _conversations() -> Iterator[Heavy]:
    yield Heavy("a template that never ends", {"messages": _QUESTION, "chat_template": _RUNAWAY}, (400,), CHAT)
    messages = [{"role": ("user", "assistant")[index % 2], "content": _text(1000)} for index in range(16_384)]
    fields: Json = {"messages": messages, "input": messages, "truncate_prompt_tokens": 100, "max_output_tokens": 2}
    for path in (CHAT, "/v1/messages", "/v1/responses"):
        yield Heavy(f"16,384 messages to {path}", fields, path=path)
    schema = {"type": "object", "properties": {word: {"type": "string"} for word in WORDS[:5]}}
    tools = [{"function": {"name": f"f{index}", "parameters": schema, "strict": True}} for index in range(1280)]
    # llguidance takes far more memory for a grammar than its text has.
    yield Heavy("1,280 strict tools", {"messages": _QUESTION, "tools": tools}, path=CHAT, max_memory_ratio=200)


def _ids(count: int) -> list[int]:
    return random.Random(0).choices(range(1000, 10_000), k=count)


def _text(size: int) -> str:
    return " ".join(random.Random(0).choices(WORDS, k=size // 3))[:size]


def _biases(count: int) -> dict[str, int]:
    return dict.fromkeys(map(str, range(count)), 1)
