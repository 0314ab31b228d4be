"""Drives verl's own server and weight sender, without a Ray cluster. Its arguments are those of imitation.py."""

import asyncio
import json
import os
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import httpx
import ray
from transformers import AutoModelForCausalLM
from verl.workers.config import CheckpointEngineConfig, HFModelConfig, RolloutConfig
from verl.workers.rollout.replica import RolloutMode
from verl.workers.rollout.vllm_rollout import ServerAdapter
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer


class Actor:
    """Runs an object's methods on a loop of its own, as Ray would: the sender blocks the loop that it is on."""

    def __init__(self, target):
        self.target = target
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def __getattr__(self, name):
        def remote(*args, **kwargs):
            call = getattr(self.target, name)(*args, **kwargs)
            return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, self.loop))

        return SimpleNamespace(remote=remote)


def make_server(folder, lora_rank=0, **changes):
    settings = {
        "name": "vllm",
        "dtype": "float32",
        "tensor_model_parallel_size": 1,
        "response_length": 8,
        "max_num_seqs": 8,
        "ignore_eos": True,
        "checkpoint_engine": CheckpointEngineConfig(update_weights_bucket_megabytes=1),
        "engine_kwargs": {"vllm": {"kv_cache_memory_bytes": "16M"}},
    }
    config = RolloutConfig(**settings | changes)
    model_config = HFModelConfig(path=str(folder), lora_rank=lora_rank)
    num_workers = config.tensor_model_parallel_size * config.data_parallel_size
    server = vLLMHttpServer(config, model_config, RolloutMode.HYBRID, [None] * num_workers, 0, 0, num_workers, 1, "")
    return Actor(server)


def make_trainers(server):
    """One for each of the engine's workers."""
    trainers = []
    os.environ["RAY_LOCAL_WORLD_SIZE"] = str(len(server.target.workers))
    for rank in range(len(server.target.workers)):
        os.environ["RANK"] = str(rank)
        trainer = ServerAdapter(server.target.config, server.target.model_config, device_mesh=None)
        trainer.server_handle = server
        trainers.append(Actor(trainer))
    del os.environ["RANK"]
    return trainers


async def update(server, trainers, folder, step):
    weights = AutoModelForCausalLM.from_pretrained(folder).state_dict()
    await server.wait_for_requests_to_drain.remote()
    await trainers[0].release.remote()
    await trainers[0].resume.remote(["weights"])
    options = {"global_steps": step, "peft_config": None, "base_sync_done": True}
    await asyncio.gather(*(each.update_weights.remote(iter(weights.items()), **options) for each in trainers))
    await trainers[0].resume.remote(["kv_cache"])


async def roll_out(server, prompt, request_id, **params):
    params |= {"temperature": 1.0, "top_p": 1, "top_k": -1, "logprobs": True}
    output = await server.generate.remote(prompt, params, request_id)
    return output.model_dump() | {"is_aborted": output.stop_reason == "aborted"}


async def begin(server, prompt, request_id):
    task = asyncio.create_task(roll_out(server, prompt, request_id, max_tokens=4000))
    while request_id not in server.target.engine.output_processor.request_states or server.target._admitting:
        assert not task.done(), task.result()
        await asyncio.sleep(0.005)
    return task


async def refusal(folder, **changes):
    try:
        await make_server(folder, **changes).launch_server.remote()
    except (ValueError, ImportError) as error:
        return str(error)


async def main(folder, prompt, changes):
    ray.get_runtime_context = lambda: SimpleNamespace(get_job_id=lambda: f"test{os.getpid()}")
    ray.util.get_node_ip_address = lambda: "127.0.0.1"
    server = make_server(folder / "old", **changes)
    await server.launch_server.remote()
    trainers = make_trainers(server)
    await update(server, trainers, folder / "old", step=1)
    seen = {"old": await roll_out(server, prompt, "old")}

    one = await begin(server, prompt, "one")
    other = await begin(server, prompt, "other")
    assert await server.abort_request.remote("one") == {"aborted": True, "request_id": "one"}
    seen["aborted_alone"] = await one
    seen["aborted_ids"] = (await server.abort_all_requests.remote())["request_ids"]
    seen["aborted_with_all"] = await other

    await update(server, trainers, folder / "new", step=2)
    await server.resume_generation.remote()
    seen["new"] = await roll_out(server, prompt, "new")
    host, port = server.target.get_server_address()
    async with httpx.AsyncClient(base_url=f"http://{host}:{port}", trust_env=False) as client:
        body = {"prompt": prompt, "logprobs": 0, "return_token_ids": True, "ignore_eos": True}
        seen["completion"] = (await client.post("/v1/completions", json=body)).json()
        seen["metrics"] = (await client.get("/metrics")).text
    server.target.engine.shutdown()
    seen["lora_error"] = await refusal(folder / "old", lora_rank=8)
    seen["fp8_error"] = await refusal(folder / "old", quantization="fp8")
    (folder / "seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), json.loads(sys.argv[2]), json.loads(sys.argv[3])))
