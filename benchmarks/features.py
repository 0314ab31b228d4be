"""Times speculation and LoRA against the plain engine: python benchmarks/features.py MODEL CHECK...

verify  What a step with four drafts costs, in plain steps. One request.
copy    The speed-up of n-gram drafts on a request that copies 600 tokens of code. Needs a real model.
self    The share of drafts accepted when the model drafts for itself. Needs a real model.
lora    Throughput with eight rank-16 adapters on every projection, over that without. 256 requests.
"""

import inspect
import json
import random
import statistics
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from tokenmill import LLM, LoRARequest, SamplingParams


def start(model: str, **options: Any) -> LLM:
    return LLM(model, max_model_len=8192, kv_cache_memory_bytes="40G", enable_prefix_caching=False, **options)


def seconds(run: Callable[[], object], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def drafts(llm: LLM) -> tuple[float, float]:
    """Return how many tokens were drafted, and how many of them accepted."""
    totals = {each.name: getattr(each, "value", 0) for each in llm.get_metrics()}
    return totals.get("vllm:spec_decode_num_draft_tokens", 0), totals.get("vllm:spec_decode_num_accepted_tokens", 0)


def verify(model: str) -> None:
    def step_ms(llm: LLM, context: int) -> float:
        prompt, accepted = random.Random(0).choices(range(10, 9999), k=context), drafts(llm)[1]
        params = [SamplingParams(max_tokens=count, ignore_eos=True, temperature=2, seed=0) for count in (1, 513)]
        prefill, whole = (seconds(lambda each=each: llm.generate(prompt, each, use_tqdm=False)) for each in params)  # type: ignore[misc]
        return 1000 * (whole - prefill) / (512 - (drafts(llm)[1] - accepted) / 3)

    config = {"method": "ngram", "num_speculative_tokens": 4, "adaptive": False}
    plain, drafting = (start(model, skip_tokenizer_init=True, speculative_config=each) for each in (None, config))
    for context in (128, 7000):
        before, after = step_ms(plain, context), step_ms(drafting, context)
        print(f"verify at {context}: {before:.2f} ms plain, {after:.2f} with drafts, {after / before:.2f}x")


def copy(model: str) -> None:
    passage = inspect.getsource(textwrap.TextWrapper._wrap_chunks)
    prompt = f"{passage}\n# The same again:\n{passage[:300]}"
    params, rates = SamplingParams(temperature=0, max_tokens=600, ignore_eos=True), []
    for config in (None, {"method": "ngram", "num_speculative_tokens": 5}):
        llm = start(model, speculative_config=config)
        rates.append(600 / seconds(lambda llm=llm: llm.generate(prompt, params, use_tqdm=False), 5))  # type: ignore[misc]
    drafted, accepted = drafts(llm)
    print(f"copy: {rates[0]:.0f} and {rates[1]:.0f} tokens/s, {rates[1] / rates[0]:.2f}x")
    print(f"copy: {accepted / drafted:.0%} of the drafts were accepted")


def draft_for_itself(model: str) -> None:
    llm = start(model, speculative_config={"model": model, "num_speculative_tokens": 4, "adaptive": False})
    topics = ["rivers", "the moon", "baking bread", "sorting in Python", "Rome", "whales", "chess", "the violin"]
    for temperature in (0, 0.8):
        before = drafts(llm)
        for topic in topics:
            params = SamplingParams(temperature=temperature, max_tokens=200)
            llm.chat([{"role": "user", "content": f"Tell me about {topic}."}], params, use_tqdm=False)
        drafted, accepted = (now - then for now, then in zip(drafts(llm), before, strict=True))
        print(f"self at temperature {temperature}: {accepted / drafted:.1%} of {drafted} accepted")


def lora(model: str) -> None:
    llm, sizes = start(model, skip_tokenizer_init=True, enable_lora=True, max_loras=8), random.Random(0)
    lengths = [(sizes.randint(100, 1024), sizes.randint(100, 1024)) for _ in range(256)]
    prompts = [sizes.choices(range(10, 9999), k=count) for count, _ in lengths]
    params = [SamplingParams(temperature=0, max_tokens=count, ignore_eos=True) for _, count in lengths]
    with tempfile.TemporaryDirectory() as root:
        requests = [LoRARequest(str(n), n + 1, _write_adapter(Path(root, str(n)), llm)) for n in range(8)]
        llm.generate(prompts[:8], SamplingParams(max_tokens=8), lora_request=requests, use_tqdm=False)
        plain = seconds(lambda: llm.generate(prompts, params, use_tqdm=False), 1)
        adapted = seconds(lambda: llm.generate(prompts, params, lora_request=requests * 32, use_tqdm=False), 1)
    total = sum(count for _, count in lengths)
    print(f"lora: {total / plain:.0f} and {total / adapted:.0f} tokens/s, {plain / adapted:.1%}")


def _write_adapter(folder: Path, llm: LLM) -> Path:
    tensors = {}
    for name, (num_outputs, num_inputs) in llm.frontend.info.lora_targets.items():
        if ".layers." in name:
            tensors[f"base_model.model.{name}.lora_A.weight"] = torch.randn(16, num_inputs).bfloat16() / 100
            tensors[f"base_model.model.{name}.lora_B.weight"] = torch.randn(num_outputs, 16).bfloat16() / 100
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 16, "lora_alpha": 16}))
    return folder


if __name__ == "__main__":
    for check in sys.argv[2:]:
        {"verify": verify, "copy": copy, "self": draft_for_itself, "lora": lora}[check](sys.argv[1])
