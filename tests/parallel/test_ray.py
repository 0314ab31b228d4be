import os
import tempfile

import psutil
import pytest
from isolation import on_loopback_only
from support import DEEPSEEK, greedy, random_ids, reference_greedy, save_tiny, start, tokens_of

ray = pytest.importorskip("ray")


@on_loopback_only
@pytest.mark.slow
def test_two_nodes_hold_a_stage_each_and_then_lanes(tmp_path, monkeypatch):
    from ray.cluster_utils import Cluster

    tiny, prompts = save_tiny(tmp_path, "deepseek_v3", **DEEPSEEK), [random_ids(40, 0), [5]]
    expected = [reference_greedy(tiny.model, prompt, 9) for prompt in prompts]
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # Ray's socket paths must be short
        for name, value in {"RAY_TMPDIR": folder, "RAY_USAGE_STATS_ENABLED": "0", "GLOO_SOCKET_IFNAME": "lo"}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("SPT_NOENV", "1")  # or a process's title overwrites what can be seen of its environment
        cluster, node = Cluster(), {"num_cpus": 3, "num_gpus": 0, "object_store_memory": 80 << 20}
        try:
            nodes = [cluster.add_node(include_dashboard=False, **node), cluster.add_node(**node)]
            monkeypatch.setenv("RAY_ADDRESS", cluster.address)
            monkeypatch.setenv("NCCL_DEBUG", "VERSION")  # the nodes run already, without it
            llm = start(
                tiny.folder, device="cpu", tensor_parallel_size=2, pipeline_parallel_size=2, worker_use_ray=True
            )
            assert tokens_of(llm.generate(prompts, greedy(9))) == expected

            ray.init(cluster.address)
            groups = ray.util.placement_group_table().values()
            homes = sorted(sorted(set(group["bundles_to_node_id"].values())) for group in groups)
            assert homes == sorted([each.node_id] for each in nodes)
            llm.llm_engine.shutdown()

            lanes = {"data_parallel_size": 2, "enable_expert_parallel": True, "data_parallel_backend": "ray"}
            llm = start(tiny.folder, device="cpu", **lanes)
            assert tokens_of(llm.generate(prompts, greedy(9))) == expected
            family = psutil.Process(os.getpid()).children(recursive=True)
            rank = next(each for each in family if each.name().startswith("ray::Rank"))
            assert rank.environ()["NCCL_DEBUG"] == "VERSION"
            rank.kill()
            assert tokens_of(llm.generate(prompts, greedy(9))) == expected
            assert sum(llm.frontend.stats.num_restarts) == 1
            llm.llm_engine.shutdown()
        finally:
            ray.shutdown()
            cluster.shutdown()
