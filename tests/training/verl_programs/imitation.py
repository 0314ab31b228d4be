"""Makes the calls that verl 0.9 makes of vLLM, without verl. Its argument is a folder with `old` and `new` models."""

import asyncio
import json
import sys
from pathlib import Path

import httpx
import uvicorn
import vllm.entrypoints.cli.serve
from vllm import SamplingParams
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.openai.api_server import build_app, init_app_state
from vllm.inputs import TokensPrompt
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine import FinishReason
from vllm.v1.engine.async_llm import AsyncLLM

FLAGS = """
    --dtype float32 --load_format dummy --distributed_executor_backend mp --worker_extension_cls imitation.Extension
    --max_model_len 4096 --max_num_seqs 8 --no-enable_chunked_prefill --max_num_batched_tokens 4096
    --enable_prefix_caching --enable_sleep_mode --logprobs_mode processed_logprobs --no-enforce_eager
    --gpu_memory_utilization 0.5 --disable_log_stats --tensor_parallel_size 1 --seed 42 --hf_overrides {}
    --override_generation_config {"temperature":1.0,"top_k":-1,"top_p":1,"max_new_tokens":8} --scheduling_policy fcfs
    --compilation_config {"cudagraph_mode":"FULL_AND_PIECEWISE"} --data_parallel_size 1 --data_parallel_size_local 1
    --kv_cache_memory_bytes 16M --api_key secret
"""


class Extension:
    def monkey_patch_model(self, vocab_size):
        model = self.model_runner.model
        compute_logits = model.compute_logits

        def without_padding(*args):
            logits = compute_logits(*args)
            logits[..., vocab_size:] = float("-inf")
            return logits

        model.compute_logits = without_padding

    def update_weights_from_file(self, path):
        from safetensors.torch import load_file
        from vllm.model_executor.layers.quantization.fp8 import Fp8Config
        from vllm.model_executor.model_loader.utils import process_weights_after_loading

        config = self.model_runner.vllm_config
        assert not isinstance(config.quant_config, Fp8Config)
        for pair in load_file(path).items():
            self.model_runner.model.load_weights([pair])
        process_weights_after_loading(self.model_runner.model, config.model_config, self.device)

    def update_adapter(self):
        self.remove_lora(123)


def parse(*words):
    parser = FlexibleArgumentParser(description="vLLM CLI")
    [command] = vllm.entrypoints.cli.serve.cmd_init()
    command.subparser_init(parser.add_subparsers(dest="subparser")).set_defaults(dispatch_function=command.cmd)
    args = parser.parse_args([command.name, *words])
    args.model = args.model_tag
    command.validate(args)
    return args


async def launch(args):
    engine_args = AsyncEngineArgs.from_cli_args(args)
    config = engine_args.create_engine_config(usage_context=UsageContext.OPENAI_API_SERVER)
    config.parallel_config.data_parallel_master_port = 1234
    engine = AsyncLLM.from_vllm_config(
        vllm_config=config, usage_context=UsageContext.OPENAI_API_SERVER, disable_log_stats=True
    )
    await engine.reset_mm_cache()
    await engine.collective_rpc("monkey_patch_model", kwargs={"vocab_size": len(await engine.get_tokenizer())})
    tasks = await engine.get_supported_tasks()
    app = build_app(args, supported_tasks=tasks, model_config=engine.model_config)
    await init_app_state(engine, app.state, args, tasks)
    server = uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=0, log_level="warning"))
    serving = asyncio.create_task(server.serve())
    while not server.started:
        assert not serving.done()
        await asyncio.sleep(0.01)
    return engine, server.servers[0].sockets[0].getsockname()[1]


async def roll_out(engine, prompt, request_id, max_tokens=8, has_begun=None):
    params = SamplingParams(max_tokens=max_tokens, logprobs=0, top_k=-1, ignore_eos=True)
    prompt = TokensPrompt(prompt_token_ids=prompt, multi_modal_data={})
    async for result in engine.generate(prompt=prompt, sampling_params=params, request_id=request_id, priority=0):
        [output] = result.outputs
        if has_begun:
            has_begun.set()
    logprobs = [each[token].logprob for token, each in zip(output.token_ids, output.logprobs, strict=True)]
    return {"token_ids": output.token_ids, "log_probs": logprobs, "is_aborted": output.finish_reason == "abort"}


async def begin(engine, prompt, request_id):
    has_begun = asyncio.Event()
    task = asyncio.create_task(roll_out(engine, prompt, request_id, 4000, has_begun))
    await has_begun.wait()
    return task


async def update(engine, folder):
    await engine.wait_for_requests_to_drain()
    await engine.sleep(level=2)
    await engine.reset_encoder_cache()
    await engine.wake_up(tags=["weights"])
    await engine.reset_prefix_cache(reset_connector=True)
    await engine.collective_rpc("update_weights_from_file", kwargs={"path": str(folder / "model.safetensors")})
    await engine.wake_up(tags=["kv_cache"])


async def main(folder, prompt):
    engine, port = await launch(parse(str(folder / "old"), *FLAGS.split()))
    seen = {"tasks": await engine.get_supported_tasks()}
    await update(engine, folder / "old")
    seen["old"] = await roll_out(engine, prompt, "old")

    one = await begin(engine, prompt, "one")
    other = await begin(engine, prompt, "other")
    state = engine.output_processor.request_states.get("one")
    state.queue.put(
        state.make_request_output([], pooling_output=None, finish_reason=FinishReason.ABORT, stop_reason=None)
    )
    engine.output_processor.abort_requests(["one"])
    await engine.engine_core.abort_requests_async(["one"])
    seen["aborted_alone"] = await one
    seen["aborted_ids"] = list(engine.output_processor.request_states.keys())
    await engine.pause_generation(wait_for_inflight_requests=False, clear_cache=True)
    seen["aborted_with_all"] = await other

    await update(engine, folder / "new")
    await engine.resume_generation()
    seen["new"] = await roll_out(engine, prompt, "new")
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
        body = {"prompt": prompt, "logprobs": 0, "return_token_ids": True, "ignore_eos": True}
        seen["status_without_key"] = (await client.post("/v1/completions", json=body)).status_code
        seen["completion"] = (await client.post("/v1/completions", json=body, headers={"x-api-key": "secret"})).json()
        seen["metrics"] = (await client.get("/metrics")).text
    try:
        await engine.collective_rpc("update_adapter")
    except vllm.RequestFailedError as error:
        seen["adapter_error"] = str(error)
    engine.shutdown()
    (folder / "seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), json.loads(sys.argv[2])))
