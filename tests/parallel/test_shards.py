"""Every family and format, split over ranks that are threads of this process. That needs no slow starts."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from models.test_families import CASES
from models.test_formats import FORMATS, save_mxfp4_gpt_oss, save_quantized, save_quantized_experts
from support import ENGINE, TINY, random_ids, reference_logits, save_tiny
from transformers import AutoConfig, AutoModel

from tokenmill import EngineArgs
from tokenmill.kernels.collectives import Group
from tokenmill.kernels.fast_sums import choose_sums
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.recurrence import StateTables, StateWork
from tokenmill.models.fallback.attention import rehearsal_batch
from tokenmill.models.families import describe
from tokenmill.models.load import read_blueprint
from tokenmill.models.loading.hf_config import modernize
from tokenmill.models.sharding import Shard
from tokenmill.settings.translate import translate
from tokenmill.worker.cache.storage import Storage

PROMPT, CPU = random_ids(30, 0), torch.device("cpu")


class Threads(Group):
    def __init__(self, rank, size, table=None, barrier=None):
        super().__init__()
        self.rank, self.size, self.is_alone, self.table, self.barrier = rank, size, False, table, barrier

    def gather(self, x):
        self.table[self.rank] = x
        self.barrier.wait()
        parts = torch.stack(self.table)
        self.barrier.wait()
        return parts

    def sum(self, x):
        return self.gather(x).sum(0)


def test_a_faster_sum_serves_only_where_it_is_right_on_all_ranks_and_faster_on_the_slowest():
    shared = [None] * 3, threading.Barrier(3, timeout=20)

    def choose(rank):
        group = Threads(rank, 3, *shared)

        def missing(x):
            raise RuntimeError("no kernel")

        first_results = {}
        candidates = {
            "missing": missing,
            "wrong on one": lambda x: group.sum(x) * (1 + (rank == 2)),
            "in another order on each": lambda x: functools.reduce(torch.add, group.gather(x).roll(rank, 0)),
            "stale": lambda x: first_results.setdefault(len(x), group.sum(x)),
            "small": lambda x: group.sum(x),
            "middling": lambda x: group.sum(x),
        }
        names = {each: name for name, each in candidates.items()}

        def seconds(each, x):
            by_name = {None: 20, "small": x.nbytes / 4096, "middling": 10 + (rank == 1) * x.nbytes / 32768}
            return 1e-6 * by_name.get(names.get(each), 1)

        return {
            size >> 10: names[each]
            for size, each in choose_sums(group, candidates, torch.float32, CPU, seconds).items()
        }

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(choose, range(3))) == [{16: "small", 64: "middling", 256: "middling"}] * 3


@pytest.mark.parametrize("num_stages", [2, 3, 8, 21])
def test_stages_start_at_indexers_and_are_about_even(num_stages):
    sizes = {"num_hidden_layers": 78, "hidden_size": 64, "num_attention_heads": 4, "vocab_size": 9}
    config = sizes | {"architectures": ["GlmMoeDsaForCausalLM"], "intermediate_size": 8, "index_topk_freq": 4}
    spec = describe(modernize(config))
    stages = [Shard(stages=Threads(stage, num_stages)).layers(spec) for stage in range(num_stages)]
    assert [layer for stage in stages for layer in stage] == list(range(78))
    assert all(stage and spec.of_layer(stage.start).has_index_keys for stage in stages)
    assert max(map(len, stages)) < 78 / num_stages + 4


def run_split(folder, size, **options):
    """Return the last states and the logits of two stages of `size` ranks."""
    config = translate(
        EngineArgs(folder, **ENGINE, tensor_parallel_size=size, pipeline_parallel_size=2, **options)
    ).engine
    shared = [None] * size, threading.Barrier(size, timeout=20)
    shards = [
        [
            Shard(Threads(rank, size, *shared), Threads(stage, 2), config.parallelism.splits_experts)
            for stage in range(2)
        ]
        for rank in range(size)
    ]
    ranks = [[read_blueprint(config, each).build(Kernels(), CPU, torch.float32, int) for each in own] for own in shards]

    def run(stages):
        x = stages[0].embed(torch.tensor(PROMPT))
        carried = [model.per_layer.carry(len(PROMPT)) for model in stages if model.per_layer]
        for model in stages:
            if carried:
                carried[1].copy_(carried[0])
            cache = Storage(config, torch.float32, CPU, num_rows=1, max_drafts=0).add(model.cache_plan.in_one_group())
            cache.allocate(len(PROMPT), 1)
            batch = rehearsal_batch([0], [len(PROMPT)], len(PROMPT), CPU)
            batch = replace(batch, token_ids=torch.tensor(PROMPT))
            if cache.states:
                tables = StateTables(torch.zeros(1).long(), torch.tensor([len(PROMPT)]), max_short=1)
                batch = replace(batch, states=StateWork(tables, None, None, torch.zeros(1, 2).long()))
            x = model(x, cache.layers, batch)
        return x, model.head(x, torch.empty(len(x), len(model.embeddings)))

    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(run, ranks))[-1]


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("name", list(CASES)[: list(CASES).index("linear")])
def test_every_family(tmp_path, name, size):
    model = save_tiny(tmp_path, CASES[name][0], **CASES[name][1]).model
    torch.testing.assert_close(run_split(tmp_path, size)[1], reference_logits(model, PROMPT), atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", ["qwen2", "phi3", "experts"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format(tmp_path, name, kind):
    if kind == "experts":
        model = save_quantized_experts(tmp_path, name, moe_intermediate_size=96)
    else:
        model = save_quantized(tmp_path, name, kind)
    torch.testing.assert_close(run_split(tmp_path, 2)[1], reference_logits(model, PROMPT), atol=1e-3, rtol=0)


@pytest.mark.parametrize("splits_experts", [False, True])
def test_gpt_oss_counts_each_bias_once(tmp_path, splits_experts):
    model = save_mxfp4_gpt_oss(tmp_path)
    logits = run_split(tmp_path, 2, enable_expert_parallel=splits_experts)[1]
    torch.testing.assert_close(logits, reference_logits(model, PROMPT), atol=1e-3, rtol=0)


def test_fp8_on_load_rounds_alike_on_any_ranks(tiny):
    one, two = (run_split(tiny.folder, size, quantization="fp8")[1] for size in (1, 2))
    torch.testing.assert_close(one, two, atol=2e-4, rtol=0)


def test_an_encoder(tmp_path):
    model = AutoModel.from_config(AutoConfig.for_model("bert", **TINY | {"pad_token_id": 0})).eval()
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(
        run_split(tmp_path, 2)[0], model(torch.tensor([PROMPT]))[0][0].detach(), atol=1e-4, rtol=0
    )
