"""Teach a model to answer with many vowels, by TRL's GRPO. Nothing here knows of tokenmill.

    tokenmill run examples/grpo.py HuggingFaceTB/SmolLM2-135M-Instruct trained

With a URL as a third argument, the rollouts come from that server instead.
"""

import json
import sys

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer


def share_of_vowels(completions: list[str], **_: object) -> list[float]:
    return [sum(letter in "aeiou" for letter in text) / max(len(text), 1) for text in completions]


model, folder, *url = sys.argv[1:]
has_gpu = torch.cuda.is_available()
config = GRPOConfig(
    output_dir=folder,
    use_vllm=True,
    vllm_mode="server" if url else "colocate",
    vllm_server_base_url=url[0] if url else None,
    vllm_enable_sleep_mode=True,
    vllm_gpu_memory_utilization=0.1,
    vllm_max_model_length=128,
    max_completion_length=16,
    num_generations=4,
    per_device_train_batch_size=8,
    max_steps=4,
    learning_rate=1e-3,
    logging_steps=1,
    use_cpu=not has_gpu,
    bf16=False,
    report_to="none",
    save_strategy="no",
)
prompts = Dataset.from_dict({"prompt": [f"{number} is" for number in range(32)]})
trainer = GRPOTrainer(model, share_of_vowels, config, train_dataset=prompts)
trainer.train()
trainer.save_model()
# How far the logprobs of each step's rollouts were from the trainer's own.
key = "sampling/sampling_logp_difference/mean"
print("Differences:", json.dumps([entry[key] for entry in trainer.state.log_history if key in entry]))
