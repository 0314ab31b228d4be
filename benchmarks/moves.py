"""How fast a long prefix comes back from the host tier and from a prefill server, and what other streams notice.

python benchmarks/moves.py MODEL [-v]
"""

import itertools
import random
import statistics
import sys
import time
from typing import NamedTuple

from tokenmill import LLM, RequestOutputKind, SamplingParams

PREFIX_TOKENS = 8000
CACHE_TOKENS = 32768
NUM_STREAMS = 16
NUM_ROUNDS = 5
PORT = 14579
ONE_TOKEN = SamplingParams(max_tokens=1)
draw = random.Random(0)


class Timing(NamedTuple):
    wait_s: float  # for the first token
    gap_s: float  # the mean one of another stream meanwhile
    longest_gap_s: float
    usual_gap_s: float  # just before
    num_cached: int


def new_prompt(length: int = PREFIX_TOKENS + 1) -> list[int]:
    return draw.choices(range(10, 9999), k=length)


def start(model: str, **options: object) -> LLM:
    sizes = {"max_model_len": 16384, "num_gpu_blocks_override": CACHE_TOKENS // 16}
    return LLM(model, skip_tokenizer_init=True, **sizes, **options)


def beside_streams(llm: LLM, prompt: list[int]) -> Timing:
    engine = llm.llm_engine
    endless = SamplingParams(max_tokens=1000, ignore_eos=True, output_kind=RequestOutputKind.DELTA)
    streams = [f"{draw.random()}" for _ in range(NUM_STREAMS)]
    for name in streams:
        engine.add_request(name, new_prompt(15), endless)
    stamps: list[tuple[float, int]] = []  # of the first stream's outputs, with their numbers of tokens
    began = 0.0
    num_before = 60
    result = None
    while result is None:
        for output in engine.step():
            if output.request_id == streams[0]:
                stamps.append((time.perf_counter(), len(output.outputs[0].token_ids)))
            elif output.request_id == "long":
                result = output
        if len(stamps) == num_before and not began:
            began = time.perf_counter()
            engine.add_request("long", prompt, ONE_TOKEN)
    wait_s = time.perf_counter() - began
    engine.abort_request(streams)

    def mean_gap(some: list[tuple[float, int]]) -> float:
        return (some[-1][0] - some[0][0]) / sum(count for _, count in some[1:])

    during = stamps[num_before - 1 :]
    longest_s = max((after - before) / count for (before, _), (after, count) in itertools.pairwise(during))
    if "-v" in sys.argv:
        print([round(1000 * (after - before), 1) for (before, _), (after, _) in itertools.pairwise(during)][:24])
    return Timing(wait_s, mean_gap(during), longest_s, mean_gap(stamps[20:num_before]), result.num_cached_tokens)


def report(source: str, timings: list[Timing], num_bytes: int) -> None:
    timing = Timing(*map(statistics.median, zip(*timings, strict=True)))
    print(
        f"{source}: {timing.num_cached} tokens cached, the first token after {1000 * timing.wait_s:.0f} ms "
        f"({num_bytes / timing.wait_s / 1e9:.1f} GB/s). Another stream's gaps: {1000 * timing.usual_gap_s:.2f} ms "
        f"before, {1000 * timing.gap_s:.2f} meanwhile, and {1000 * timing.longest_gap_s:.2f} at most.",
        flush=True,
    )


def main(model: str) -> None:
    connector = {"kv_connector": "TcpConnector", "kv_port": PORT}
    llm = start(model, swap_space=12)
    producer = start(model, kv_transfer_config=connector | {"kv_role": "kv_producer"})
    consumer = start(model, kv_transfer_config=connector | {"kv_role": "kv_consumer"})
    num_bytes = PREFIX_TOKENS // 16 * llm.frontend.info.block_layouts[0].num_bytes
    prompts = [new_prompt() for _ in range(CACHE_TOKENS // PREFIX_TOKENS + 2)]  # each is evicted before its next turn
    report("Computed", [beside_streams(llm, prompt) for prompt in prompts], num_bytes)
    report("From the host tier", [beside_streams(llm, prompt) for prompt in prompts], num_bytes)
    timings = []
    for prompt in prompts[:NUM_ROUNDS]:
        producer.generate(prompt, ONE_TOKEN, use_tqdm=False)
        timings.append(beside_streams(consumer, prompt))
    report("From a prefill server", timings, num_bytes)


if __name__ == "__main__":
    main(sys.argv[1])
