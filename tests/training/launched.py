"""What each process of a launcher does: launched.py MODEL NEW_WEIGHTS RESULTS PROMPT."""

import json
import os
import sys
import time
from pathlib import Path

from safetensors.torch import load_file
from vllm import LLM, SamplingParams

model, new, results, prompt = sys.argv[1:]
rank = int(os.environ["RANK"])
options = {"dtype": "float32", "skip_tokenizer_init": True, "kv_cache_memory_bytes": "16M", "max_num_seqs": 4}
llm = LLM(model, tensor_parallel_size=2, distributed_executor_backend="external_launcher", **options)
model_runner = llm.llm_engine.model_executor.driver_worker.model_runner


def answer():
    time.sleep(0.5 * rank)  # the engine is done before the second copy asks
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    return llm.generate({"prompt_token_ids": json.loads(prompt)}, params)[0].outputs[0].token_ids


answers = [answer()]
llm.sleep(level=2)
answers.append(llm.is_sleeping())
try:
    model_runner.reload_weights(weights_path=new)
except ValueError:
    answers.append("refused")
llm.wake_up()
model_runner.reload_weights(weights_iterator=iter(load_file(f"{new}/model.safetensors").items()))
answers.append(answer())
Path(results, f"{rank}.json").write_text(json.dumps(answers))
