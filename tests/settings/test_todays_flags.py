"""The command lines of vLLM 0.35: what they mean here, what is named as idle, and what is refused."""

import argparse
import logging
import os
import re
from pathlib import Path
from unittest import mock

import pytest

import tokenmill
from tokenmill import ConfigError
from tokenmill.cli import parsing, serve, shared
from tokenmill.settings import flags
from tokenmill.settings.server import ServerArgs, settle
from tokenmill.settings.translate import translate


def read(line):
    parser = argparse.ArgumentParser(usage="serve", allow_abbrev=False)
    serve.add_arguments(parser)
    parsed = parsing.parse(parser, ["model", *line.split()])
    return translate(shared.engine_args(parsed)), settle(flags.read_flags(ServerArgs, parsed))


@pytest.mark.parametrize(
    ("line", "same"),
    [
        (
            "--max-model 4096 --gpu-mem=0.5 --enforce",
            "--max-model-len 4096 --gpu-memory-utilization 0.5 --enforce-eager",
        ),
        ("--no-enable-prefix --trust_remote --tensor 2", "--no-enable-prefix-caching --trust-remote-code -tp 2"),
        ("--hf-over.a.b 1", '--hf-overrides {"a":{"b":1}}'),
        ("-sc.method ngram -ep", '--speculative-config {"method":"ngram"} --enable-expert-parallel'),
        ("--spec-model other --spec-tokens 2", "--speculative-model other --num-speculative-tokens 2"),
        ("--spec-method mtp", "--speculative-config.method mtp"),
        ("--kv-offloading-size 0.5 -tp 2", "--swap-space 0.25 -tp 2"),
        ("--tokenizer-mode mistral --config-format mistral --load-format mistral", ""),
        ("--load-format runai_streamer --model-loader-extra-config.concurrency 16", "--load-format safetensors"),
        ("--kv-cache-dtype bfloat16 --dtype bfloat16", "--dtype bfloat16"),
        ("--quantization fp8_per_channel", "-q fp8"),
        ("--reasoning-config.reasoning_parser Qwen3", "--reasoning-parser qwen3"),
    ],
)
def test_two_spellings_give_the_same_settings(line, same):
    assert read(line) == read(same)


def test_a_flag_that_tunes_vllm_changes_no_setting_and_is_named_once(caplog):
    caplog.set_level(logging.INFO, "tokenmill")
    line = "--kernel-config.enable_jit_warmup false --numa-bind --numa-bind-nodes 0 1 -dcp 2 -ac.mla_prefill_backend x"
    assert read(line)[0] == read("")[0]
    [notice] = [each for each in caplog.messages if "no effect" in each]
    named = notice.partition(": ")[2].rstrip(".").split(", ")
    assert sorted(named) == [
        "attention_config", "decode_context_parallel_size", "kernel_config", "numa_bind", "numa_bind_nodes"
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-dpm", "data_parallel_multi_port_external_lb=True is not supported.*tokenmill proxy"),
        ("--quantization-config.moe mxfp8", "quantization_config=.* The checkpoint's own format"),
        ("--masked-token-ids 5 6", "masked_token_ids"),
        ("--default-mm-loras.image adapter", "default_mm_loras=.* Name the adapter in each request"),
        ("--ssl-ciphers HIGH", "ssl_ciphers"),
        ("--tokenizer-mode deepseek_v4", "tokenizer_mode must be one of"),
        ("--load-format tensorizer", "load_format must be one of"),
        ("--kv-cache-dtype bfloat16 --dtype half", "has the model's dtype"),
        ("--kv-offloading-size 1 --kv-offloading-backend lmcache", "kv_offloading_backend"),
        ("--reasoning-config.reasoning_end_str done", "reasoning_end_str in reasoning_config"),
        ("-ac.use_non_causal true", "use_non_causal in attention_config"),
    ],
)
def test_a_flag_that_would_change_a_result_is_refused(line, message):
    with pytest.raises(ConfigError, match=message):
        read(line)


def test_only_variables_that_nothing_reads_are_named_as_having_no_effect(caplog):
    sources = Path(tokenmill.__file__).parent.rglob("*.py")
    in_source = {name for path in sources for name in re.findall(r'"(VLLM_\w*[A-Z])"', path.read_text())}
    assert "VLLM_IMAGE_FETCH_TIMEOUT" in in_source
    with mock.patch.dict(os.environ, dict.fromkeys([*in_source, "VLLM_MADE_UP"], "1"), clear=True):
        settle(ServerArgs())
    assert caplog.messages == ["These variables have no effect here: VLLM_MADE_UP."]


def test_an_ambiguous_abbreviation_names_what_it_could_mean(capsys):
    with pytest.raises(SystemExit):
        read("--max-lora 8")
    assert "--max-lora-rank, --max-loras. Write more of it." in capsys.readouterr().err
