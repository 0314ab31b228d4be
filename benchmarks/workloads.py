"""Time the workloads of docs/performance.md: python benchmarks/workloads.py ENGINE MODEL [WORKLOAD...]

ENGINE is tokenmill or, where it is installed, vllm. Both get the same calls. Prints tokens per second as JSON.
A folder that holds only a config.json gets random weights.
"""

import importlib
import json
import random
import statistics
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig

MAX_RUNS = 3
ENOUGH_S = 8  # a workload that has run for this long is not repeated


@dataclass(frozen=True)
class Workload:
    count: int
    prompts: tuple[int, int]  # the shortest and the longest
    outputs: tuple[int, int]
    prefix_len: int = 0  # more tokens, which all prompts start with
    as_embeddings: bool = False
    sampling: dict[str, float] = field(default_factory=lambda: {"temperature": 0})

    @property
    def max_request_len(self) -> int:
        return self.prefix_len + max(self.prompts) + max(self.outputs)


BATCH = Workload(256, prompts=(100, 1024), outputs=(100, 1024))
WORKLOADS = {
    "single": Workload(1, prompts=(128, 128), outputs=(512, 512)),
    "sixteen": Workload(16, prompts=(512, 512), outputs=(256, 256)),
    "batch": BATCH,
    "sampled": replace(BATCH, sampling={"temperature": 0.8, "top_p": 0.95, "repetition_penalty": 1.1}),
    "prefill": Workload(32, prompts=(4096, 4096), outputs=(1, 1)),
    "shared": Workload(256, prompts=(64, 64), outputs=(128, 128), prefix_len=4096),
    "embeds": replace(BATCH, outputs=(128, 128), as_embeddings=True),
    "embeds-as-ids": replace(BATCH, outputs=(128, 128)),
    "three": Workload(3, prompts=(300, 900), outputs=(256, 256)),
    "forty": Workload(40, prompts=(300, 900), outputs=(256, 256)),
    "seven-hundred": Workload(700, prompts=(50, 350), outputs=(200, 200)),
    "long-prefill": Workload(1, prompts=(32000, 32000), outputs=(1, 1)),
    "long-decode": Workload(1, prompts=(32000, 32000), outputs=(512, 512)),
    "scored": Workload(
        1024, prompts=(40, 56), outputs=(8, 8), sampling={"temperature": 0.8, "logprobs": 5, "prompt_logprobs": 1}
    ),
}


class Run(NamedTuple):
    num_tokens: int  # the generated ones or, if the workload only prefills, the prompts'
    seconds: float


class Benchmark:
    def __init__(self, engine: str, model: str, workloads: list[Workload], **options: Any) -> None:
        self._engine = importlib.import_module(engine)
        self._config = AutoConfig.from_pretrained(model)
        has_only_config = Path(model).is_dir() and [path.name for path in Path(model).iterdir()] == ["config.json"]
        longest = max(workload.max_request_len for workload in workloads)
        self._llm = self._engine.LLM(
            model=model,
            skip_tokenizer_init=True,
            max_model_len=32768 if longest > 8192 else 8192,
            gpu_memory_utilization=0.9,
            load_format="dummy" if has_only_config else "auto",
            enable_prompt_embeds=any(workload.as_embeddings for workload in workloads),
            **options,
        )

    def tokens_per_s(self, workload: Workload) -> float:
        warm_up = replace(workload, prompts=(32, 64), outputs=(8, 24), prefix_len=0)
        self.run(warm_up)
        runs = [self.run(workload)]
        while len(runs) < MAX_RUNS and sum(run.seconds for run in runs) < ENOUGH_S:
            runs.append(self.run(workload))
        return statistics.median(run.num_tokens / run.seconds for run in runs)

    def run(self, workload: Workload) -> Run:
        """Lengths are the same in every run. Contents are not, so that no run finds another's in the cache."""
        rng = random.Random(0)
        lengths = [(rng.randint(*workload.prompts), rng.randint(*workload.outputs)) for _ in range(workload.count)]
        prefix = self._random_ids(workload.prefix_len)
        prompts = [self._prompt(workload, prefix, prompt_len) for prompt_len, _ in lengths]
        options = {"ignore_eos": True, "detokenize": False, **workload.sampling}
        params = [self._engine.SamplingParams(max_tokens=output_len, **options) for _, output_len in lengths]
        began = time.perf_counter()
        results = self._llm.generate(prompts, params, use_tqdm=False)
        seconds = time.perf_counter() - began
        if workload.outputs == (1, 1):
            num_tokens = sum(prompt_len for prompt_len, _ in lengths)
        else:
            num_tokens = sum(len(result.outputs[0].token_ids) for result in results)
        return Run(num_tokens=num_tokens, seconds=seconds)

    def _prompt(self, workload: Workload, prefix: list[int], length: int) -> dict[str, Any]:
        if workload.as_embeddings:
            return {"prompt_embeds": torch.randn(length, self._config.hidden_size, dtype=self._config.dtype)}
        return {"prompt_token_ids": prefix + self._random_ids(length)}

    def _random_ids(self, count: int) -> list[int]:
        return torch.randint(self._config.vocab_size // 2, (count,)).tolist()


if __name__ == "__main__":
    names = sys.argv[3:] or list(WORKLOADS)
    benchmark = Benchmark(engine=sys.argv[1], model=sys.argv[2], workloads=[WORKLOADS[name] for name in names])
    rates = {name: round(benchmark.tokens_per_s(WORKLOADS[name])) for name in names}
    print(json.dumps(rates))
