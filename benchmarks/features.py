"""Times speculation and LoRA against the plain engine: python benchmarks/features.py MODEL CHECK...

verify  What a step with three drafts costs, in plain steps. One request.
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
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file

from tokenmill import LLM, LoRARequest, SamplingParams

NUM_REPEATS = 3


class DraftCounts(NamedTuple):
    drafted: float
    accepted: float


def start(model: str, **options: Any) -> LLM:
    return LLM(model, max_model_len=8192, kv_cache_memory_bytes="40G", enable_prefix_caching=False, **options)


def generate_s(llm: LLM, prompts: Any, params: Any, repeats: int = NUM_REPEATS, **options: Any) -> float:
    """Return the median time of a call to `generate`."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False, **options)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def draft_counts(llm: LLM) -> DraftCounts:
    totals = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    return DraftCounts(
        drafted=totals.get("vllm:spec_decode_num_draft_tokens", 0),
        accepted=totals.get("vllm:spec_decode_num_accepted_tokens", 0),
    )


def step_ms(llm: LLM, context_len: int) -> float:
    prompt = random.Random(0).choices(range(10, 9999), k=context_len)
    num_decoded = 512
    options = {"ignore_eos": True, "temperature": 2, "seed": 0}
    accepted_before = draft_counts(llm).accepted
    prefill_s = generate_s(llm, prompt, SamplingParams(max_tokens=1, **options))
    whole_s = generate_s(llm, prompt, SamplingParams(max_tokens=1 + num_decoded, **options))
    accepted_per_run = (draft_counts(llm).accepted - accepted_before) / NUM_REPEATS
    num_steps = num_decoded - accepted_per_run  # each accepted draft saves a step
    return 1000 * (whole_s - prefill_s) / num_steps


def verify(model: str) -> None:
    config = {"method": "ngram", "num_speculative_tokens": 3, "adaptive": False}
    plain = start(model, skip_tokenizer_init=True)
    drafting = start(model, skip_tokenizer_init=True, speculative_config=config)
    for context_len in (128, 7000):
        plain_ms = step_ms(plain, context_len)
        drafting_ms = step_ms(drafting, context_len)
        ratio = drafting_ms / plain_ms
        print(f"verify at {context_len}: {plain_ms:.2f} ms plain, {drafting_ms:.2f} with drafts, {ratio:.2f}x")


def copy(model: str) -> None:
    passage = inspect.getsource(textwrap.TextWrapper._wrap_chunks)
    prompt = f"{passage}\n# The same again:\n{passage[:300]}"
    params = SamplingParams(temperature=0, max_tokens=600, ignore_eos=True)
    llm = start(model)
    plain_rate = 600 / generate_s(llm, prompt, params, repeats=5)
    llm = start(model, speculative_config={"method": "ngram", "num_speculative_tokens": 5})
    drafting_rate = 600 / generate_s(llm, prompt, params, repeats=5)
    counts = draft_counts(llm)
    print(f"copy: {plain_rate:.0f} and {drafting_rate:.0f} tokens/s, {drafting_rate / plain_rate:.2f}x")
    print(f"copy: {counts.accepted / counts.drafted:.0%} of the drafts were accepted")


def draft_for_itself(model: str) -> None:
    llm = start(model, speculative_config={"model": model, "num_speculative_tokens": 4, "adaptive": False})
    topics = ["rivers", "the moon", "baking bread", "sorting in Python", "Rome", "whales", "chess", "the violin"]
    for temperature in (0, 0.8):
        before = draft_counts(llm)
        for topic in topics:
            params = SamplingParams(temperature=temperature, max_tokens=200)
            llm.chat([{"role": "user", "content": f"Tell me about {topic}."}], params, use_tqdm=False)
        after = draft_counts(llm)
        drafted = after.drafted - before.drafted
        accepted = after.accepted - before.accepted
        print(f"self at temperature {temperature}: {accepted / drafted:.1%} of {drafted} accepted")


def lora(model: str) -> None:
    llm = start(model, skip_tokenizer_init=True, enable_lora=True, max_loras=8)
    rng = random.Random(0)
    lengths = [(rng.randint(100, 1024), rng.randint(100, 1024)) for _ in range(256)]
    prompts = [rng.choices(range(10, 9999), k=prompt_len) for prompt_len, _ in lengths]
    params = [SamplingParams(temperature=0, max_tokens=output_len, ignore_eos=True) for _, output_len in lengths]
    with tempfile.TemporaryDirectory() as root:
        adapters = []
        for index in range(8):
            folder = Path(root, str(index))
            _write_adapter(folder, llm)
            adapters.append(LoRARequest(lora_name=str(index), lora_int_id=index + 1, lora_path=folder))
        llm.generate(prompts[:8], SamplingParams(max_tokens=8), lora_request=adapters, use_tqdm=False)  # loads them
        plain_s = generate_s(llm, prompts, params, repeats=1)
        adapted_s = generate_s(llm, prompts, params, repeats=1, lora_request=adapters * 32)
    total = sum(output_len for _, output_len in lengths)
    print(f"lora: {total / plain_s:.0f} and {total / adapted_s:.0f} tokens/s, {plain_s / adapted_s:.1%}")


def _write_adapter(folder: Path, llm: LLM) -> None:
    tensors = {}
    for name, (num_outputs, num_inputs) in llm.frontend.info.lora_targets.items():
        if ".layers." in name:
            tensors[f"base_model.model.{name}.lora_A.weight"] = torch.randn(16, num_inputs).bfloat16() / 100
            tensors[f"base_model.model.{name}.lora_B.weight"] = torch.randn(num_outputs, 16).bfloat16() / 100
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 16, "lora_alpha": 16}))


CHECKS = {"verify": verify, "copy": copy, "self": draft_for_itself, "lora": lora}

if __name__ == "__main__":
    for name in sys.argv[2:]:
        check = CHECKS[name]
        check(sys.argv[1])
