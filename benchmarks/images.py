"""Time requests with an image each, beside what the tower and the prefill take by themselves. It needs a GPU.

python benchmarks/images.py MODEL [--option KEY=JSON ...]

MODEL is a Qwen with a tower. Pictures are given as JPEG files, and none is used twice.
"""

import argparse
import io
import itertools
import json
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import PIL.Image
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from tokenmill import LLM, SamplingParams
from tokenmill.kernels.choose import choose_kernels
from tokenmill.models.loading.loader import Loader
from tokenmill.models.spec import Names
from tokenmill.models.vision.qwen import QwenTower

NUM_REQUESTS = 64
SIDE = 1024
NUM_TEXT_TOKENS = 32
DEVICE = torch.device("cuda", 0)
ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1, detokenize=False)


def new_jpeg() -> bytes:
    """It is about as smooth as a photo, and about as large."""
    coarse = PIL.Image.fromarray(np.random.default_rng().integers(0, 256, (128, 128, 3), np.uint8))
    file = io.BytesIO()
    coarse.resize((SIDE, SIDE), PIL.Image.Resampling.BICUBIC).save(file, "JPEG", quality=85)
    return file.getvalue()


def random_ids(count: int) -> list[int]:
    return random.choices(range(10, 10_000), k=count)


def new_prompts(llm: LLM) -> list[Any]:
    placeholder = llm.frontend.pictures.processor.placeholder_ids
    return [
        {"prompt_token_ids": placeholder + random_ids(NUM_TEXT_TOKENS), "multi_modal_data": {"image": new_jpeg()}}
        for _ in range(NUM_REQUESTS)
    ]


def seconds_for(llm: LLM, prompts: list[Any]) -> float:
    began = time.perf_counter()
    llm.generate(prompts, ONE_TOKEN, use_tqdm=False)
    return time.perf_counter() - began


def gpu_ms(work: Callable[[], object]) -> float:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for mark in marks:
        work()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(marks))


@torch.inference_mode()
def time_towers(llm: LLM, model: str, batch_size: int) -> dict[str, float]:
    """Return each one's milliseconds for an image. Both have random weights."""
    config = transformers.AutoConfig.from_pretrained(model).vision_config
    loader = Loader(None, Names(), DEVICE, torch.bfloat16, quantization=None, show_progress=False)
    tower = QwenTower(choose_kernels(DEVICE), loader, config.to_dict(), has_windows=hasattr(config, "window_size"))
    images = [each.image for each in llm.frontend.pictures.read({"image": [new_jpeg()] * batch_size}, None)]
    times = {"tokenmill": gpu_ms(lambda: tower.encode(images))}

    with DEVICE:
        theirs = transformers.AutoModel.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").eval()
    side = SIDE // config.patch_size
    pixels = torch.randn(batch_size * side**2, 6 * config.patch_size**2, dtype=torch.bfloat16, device=DEVICE)
    grids = torch.tensor([[1, side, side]] * batch_size, device=DEVICE)
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        with sdpa_kernel(backend):
            times[f"transformers, {backend.name}"] = gpu_ms(lambda: theirs(pixels, grids))
    return {name: round(ms / batch_size, 2) for name, ms in times.items()}


def longest_pause_ms(llm: LLM, burst: int) -> float:
    """Return the longest gap in a stream, while `burst` requests arrive with each of its tokens."""
    frontend = llm.frontend
    waiting = [
        frontend.preparer.prepare(f"image {index}", each, ONE_TOKEN) for index, each in enumerate(new_prompts(llm))
    ]
    engine = llm.llm_engine
    engine.add_request("stream", random_ids(16), SamplingParams(max_tokens=4096, ignore_eos=True, detokenize=False))
    engine.step()
    times = [time.perf_counter()]
    while waiting or engine.get_num_unfinished_requests() > 1:
        if waiting:
            frontend.submit(waiting[:burst])
            del waiting[:burst]
        if any(result.request_id == "stream" for result in engine.step()):
            times.append(time.perf_counter())
    engine.abort_request("stream")
    return max(np.diff(times)) * 1000


def measure(llm: LLM, model: str) -> None:
    [result] = llm.generate(new_prompts(llm)[0], ONE_TOKEN, use_tqdm=False)
    length = len(result.prompt_token_ids)
    towers = {size: time_towers(llm, model, size) for size in (1, 8)}
    print("Milliseconds for an image, by the size of the batch:", towers)
    tower_s = min(times["tokenmill"] for times in towers.values()) * NUM_REQUESTS / 1000
    prefill_s = min(seconds_for(llm, [random_ids(length) for _ in range(NUM_REQUESTS)]) for _ in range(2))
    whole_s = statistics.median(seconds_for(llm, new_prompts(llm)) for _ in range(3))
    ratio = whole_s / (tower_s + prefill_s)
    print(f"Tower {tower_s:.3f} s, prefill {prefill_s:.3f} s, requests {whole_s:.3f} s: {ratio:.3f} times their sum")
    for burst in (8, NUM_REQUESTS):
        print(f"Longest pause of a stream, in bursts of {burst}: {longest_pause_ms(llm, burst):.0f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--option", action="append", default=[], help="an argument of LLM")
    args = parser.parse_args()
    options = {key: json.loads(value) for key, value in (each.split("=", 1) for each in args.option)}
    measure(LLM(args.model, **{"max_model_len": 32768, "gpu_memory_utilization": 0.8} | options), args.model)


if __name__ == "__main__":
    main()
