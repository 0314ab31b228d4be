"""What a trainer waits for, and whether rollouts repeat.

    python benchmarks/training.py updates FOLDER [KEY=JSON ...]
    python benchmarks/training.py repeats FOLDER [KEY=JSON ...]

`updates` sends the checkpoint's own tensors from the GPU to an engine in another process. `repeats` runs one seeded
request in 200 batches of other sizes and lengths, in batch-invariant mode. The keys are arguments of LLM.
"""

import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file

from tokenmill import LLM, RequestOutput, SamplingParams

NUM_BATCHES = 200
GIB = 1 << 30


def seconds(*calls: Callable[[], object]) -> float:
    began = time.perf_counter()
    for call in calls:
        call()
    return time.perf_counter() - began


def used_bytes() -> int:
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return total - free


def updates(folder: Path, options: dict[str, object]) -> None:
    tensors = {}
    for file in folder.glob("*.safetensors"):
        tensors |= load_file(file, device="cuda")
    before = used_bytes()
    llm = LLM(folder, skip_tokenizer_init=True, **options)

    def answer() -> tuple[tuple[int, float], ...]:
        llm.reset_prefix_cache()
        return bits(llm.generate(list(range(10, 200)), SamplingParams(seed=0, logprobs=0), use_tqdm=False)[0])

    first_answer = answer()
    awake = used_bytes() - before
    times = [seconds(lambda: llm.load_weights(tensors)) for _ in range(5)]
    print(f"An update takes {statistics.median(times):.3f} s; the first took {times[0]:.3f} s.")
    for level in (2, 2, 1, 1):
        sleep_s = seconds(lambda level=level: llm.sleep(level))
        freed = 1 - (used_bytes() - before) / awake
        update_s = seconds(lambda: llm.wake_up(["weights"]), lambda: llm.load_weights(tensors))
        wake_s = seconds(llm.wake_up)
        answer_s = seconds(answer)
        print(
            f"Level {level} gives back {freed:.1%} of {awake / GIB:.1f} GiB. Sleep {sleep_s:.2f} s, waking the weights "
            f"and updating {update_s:.2f} s, waking the rest {wake_s:.2f} s: {sleep_s + update_s + wake_s:.2f} s. "
            f"The next request takes {answer_s:.2f} s, and is the same: {answer() == first_answer}."
        )


def bits(result: RequestOutput) -> tuple[tuple[int, float], ...]:
    output = result.outputs[0]
    return tuple((token, each[token].logprob) for token, each in zip(output.token_ids, output.logprobs, strict=True))


def repeats(folder: Path, options: dict[str, object]) -> None:
    llm = LLM(folder, skip_tokenizer_init=True, **{"batch_invariant": True} | options)
    draw = random.Random(0)
    vocab = range(10, llm.llm_engine.model_config.vocab_size - 1000)
    prompt = draw.choices(vocab, k=700)
    params = SamplingParams(seed=1, max_tokens=12, logprobs=0, ignore_eos=True)
    alone = bits(llm.generate(prompt, params, use_tqdm=False)[0])
    num_same = 0
    for batch in range(NUM_BATCHES):
        if batch % 2:
            llm.reset_prefix_cache()
        size = int(2 ** draw.uniform(0, 8))
        prompts = [draw.choices(vocab, k=draw.randint(1, 3000 // size)) for _ in range(size)]
        all_params = [SamplingParams(max_tokens=draw.randint(1, 16), ignore_eos=True) for _ in prompts]
        if batch % 5 == 0:  # its samples read the prompt's keys together
            prompts.append(prompt)
            all_params.append(SamplingParams(n=12, max_tokens=16, ignore_eos=True))
        place = draw.randint(0, len(prompts))
        prompts.insert(place, prompt)
        all_params.insert(place, params)
        num_same += bits(llm.generate(prompts, all_params, use_tqdm=False)[place]) == alone
    whole = prompt + [token for token, _ in alone]
    [scored] = llm.generate(whole, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    as_prompt = zip(whole[len(prompt) :], scored.prompt_logprobs[len(prompt) :], strict=True)
    is_same_scored = tuple((token, each[token].logprob) for token, each in as_prompt) == alone
    print(f"The same bits in {num_same} of {NUM_BATCHES} batches, and when scored as a prompt: {is_same_scored}.")


if __name__ == "__main__":
    name, path, *pairs = sys.argv[1:]
    arguments = {key: json.loads(value) for key, value in (pair.split("=", 1) for pair in pairs)}
    {"updates": updates, "repeats": repeats}[name](Path(path), arguments)
