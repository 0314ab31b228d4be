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
from typing import Any

import torch
from transformers import AutoConfig

ENOUGH_S = 8


@dataclass(frozen=True)
class Workload:
    count: int
    prompts: tuple[int, int]  # the shortest and the longest
    outputs: tuple[int, int]
    shared: int = 0
    as_embeddings: bool = False
    sampling: dict[str, float] = field(default_factory=lambda: {"temperature": 0})


BATCH = Workload(256, (100, 1024), (100, 1024))
WORKLOADS = {
    "single": Workload(1, (128, 128), (512, 512)),
    "sixteen": Workload(16, (512, 512), (256, 256)),
    "batch": BATCH,
    "sampled": replace(BATCH, sampling={"temperature": 0.8, "top_p": 0.95, "repetition_penalty": 1.1}),
    "prefill": Workload(32, (4096, 4096), (1, 1)),
    "shared": Workload(256, (64, 64), (128, 128), shared=4096),
    "embeds": replace(BATCH, outputs=(128, 128), as_embeddings=True),
    "embeds-as-ids": replace(BATCH, outputs=(128, 128)),
    "three": Workload(3, (300, 900), (256, 256)),
    "forty": Workload(40, (300, 900), (256, 256)),
    "seven-hundred": Workload(700, (50, 350), (200, 200)),
    "long-prefill": Workload(1, (32000, 32000), (1, 1)),
    "long-decode": Workload(1, (32000, 32000), (512, 512)),
    "scored": Workload(1024, (40, 56), (8, 8), sampling={"temperature": 0.8, "logprobs": 5, "prompt_logprobs": 1}),
}


class Bench:
    def __init__(self, engine: str, model: str, workloads: list[Workload]) -> None:
        self._engine, self._config = importlib.import_module(engine), AutoConfig.from_pretrained(model)
        is_bare = Path(model).is_dir() and [path.name for path in Path(model).iterdir()] == ["config.json"]
        longest = max(each.shared + each.prompts[1] + each.outputs[1] for each in workloads)
        self._llm = self._engine.LLM(
            model=model, skip_tokenizer_init=True, max_model_len=32768 if longest > 8192 else 8192,
            gpu_memory_utilization=0.9, load_format="dummy" if is_bare else "auto",
            enable_prompt_embeds=any(each.as_embeddings for each in workloads),
        )  # fmt: skip

    def tokens_per_s(self, workload: Workload) -> float:
        self._run(replace(workload, prompts=(32, 64), outputs=(8, 24), shared=0))
        runs = [self._run(workload)]
        while len(runs) < 3 and sum(seconds for _, seconds in runs) < ENOUGH_S:
            runs.append(self._run(workload))
        return statistics.median(count / seconds for count, seconds in runs)

    def _run(self, workload: Workload) -> tuple[int, float]:
        """Lengths are the same in every run. Contents are not, so that no run finds another's in the cache."""
        sizes, prefix = random.Random(0), self._ids(workload.shared)
        lengths = [(sizes.randint(*workload.prompts), sizes.randint(*workload.outputs)) for _ in range(workload.count)]
        prompts = [self._prompt(workload, prefix, length) for length, _ in lengths]
        options = {"ignore_eos": True, "detokenize": False, **workload.sampling}
        params = [self._engine.SamplingParams(max_tokens=length, **options) for _, length in lengths]
        began = time.perf_counter()
        results = self._llm.generate(prompts, params, use_tqdm=False)
        seconds, generated = time.perf_counter() - began, sum(len(result.outputs[0].token_ids) for result in results)
        return sum(length for length, _ in lengths) if workload.outputs == (1, 1) else generated, seconds

    def _prompt(self, workload: Workload, prefix: list[int], length: int) -> dict[str, Any]:
        if workload.as_embeddings:
            return {"prompt_embeds": torch.randn(length, self._config.hidden_size, dtype=self._config.dtype)}
        return {"prompt_token_ids": prefix + self._ids(length)}

    def _ids(self, count: int) -> list[int]:
        return torch.randint(self._config.vocab_size // 2, (count,)).tolist()


if __name__ == "__main__":
    names = sys.argv[3:] or list(WORKLOADS)
    bench = Bench(sys.argv[1], sys.argv[2], [WORKLOADS[name] for name in names])
    print(json.dumps({name: round(bench.tokens_per_s(WORKLOADS[name])) for name in names}))
