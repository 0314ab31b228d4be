"""The model and the server that are soaked."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Qwen2VLImageProcessor,
    Qwen3_5Config,
    Qwen3_5ForConditionalGeneration,
)

Json = dict[str, Any]

HIDDEN_SIZE = 16
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
_TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}a:"
_IMAGE_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
_CONTENT_WITH_IMAGES = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '" + "".join(_IMAGE_TOKENS) + "' if p.type == 'image' else p.text }}{% endfor %}{% endif %}"
)
_PATCH_SIZE = 4  # a token covers two by two patches


def byte_tokenizer() -> PreTrainedTokenizerFast:
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate(["<end>", *letters])}
    tokenizer = Tokenizer(models.BPE(vocab=vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=_TEMPLATE)


def make_model(folder: Path, tokenizer: Any) -> None:
    """Save a one-layer Llama of random weights."""
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=HIDDEN_SIZE,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=1 << 17,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    LlamaForCausalLM(config).save_pretrained(folder)


def make_hybrid_model(folder: Path) -> None:
    """Save a Qwen3.5 of random weights: one delta net, one attention layer, and a tower."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(_IMAGE_TOKENS, special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("{{ m.content }}", _CONTENT_WITH_IMAGES)
    tokenizer.save_pretrained(folder)
    num_pixels = {"shortest_edge": 64, "longest_edge": 1600}
    Qwen2VLImageProcessor(patch_size=_PATCH_SIZE, size=num_pixels).save_pretrained(folder)
    text = {
        "vocab_size": len(tokenizer),
        "hidden_size": HIDDEN_SIZE,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25},
        "eos_token_id": tokenizer.eos_token_id,
    }
    tower = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 1,
        "patch_size": _PATCH_SIZE,
        "num_position_embeddings": 25,
        "out_hidden_size": HIDDEN_SIZE,
    }
    start, image, end = tokenizer.convert_tokens_to_ids(_IMAGE_TOKENS)
    config = Qwen3_5Config(
        text_config=text,
        vision_config=tower,
        vision_start_token_id=start,
        image_token_id=image,
        vision_end_token_id=end,
    )
    torch.manual_seed(0)
    Qwen3_5ForConditionalGeneration(config).save_pretrained(folder)


@contextlib.contextmanager
def serving(arguments: list[str], log: Path) -> Iterator[tuple[psutil.Process, int]]:
    """Run `tokenmill serve` or `tokenmill proxy`, and yield its process and its port."""
    command = [sys.executable, "-m", "tokenmill", *arguments, "--host", "127.0.0.1", "--port", "0"]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, env=env) as process:
        try:
            while not (found := re.search(r"Serving .* on http://.*:(\d+)\n", log.read_text())):
                if process.poll() is not None:
                    raise SystemExit(f"The server did not start:\n{log.read_text()}")
                time.sleep(0.1)
            yield psutil.Process(process.pid), int(found[1])
        finally:
            process.send_signal(signal.SIGINT)


def engine_of(front: psutil.Process) -> psutil.Process:
    [engine] = [child for child in front.children() if "tokenmill.engine.process" in child.cmdline()]
    return engine


def cpu_s(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system
