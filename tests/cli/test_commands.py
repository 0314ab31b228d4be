import io
import json
import os
import subprocess
import sys

import pytest
from support import SMOL, greedy

from tokenmill import SamplingParams
from tokenmill.cli.main import main

ENGINE = ["--dtype", "float", "--kv_cache_memory_bytes=128M", "--max-model-len", "512", "--enforce-eager"]
GREEDY = ["--temperature", "0", "--max-tokens", "12"]


def feed(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), encoding="utf-8"))


def answer(llm, *turns):
    messages = [{"role": ["user", "assistant"][index % 2], "content": turn} for index, turn in enumerate(turns)]
    return llm.chat(messages, SamplingParams(temperature=0, max_tokens=12))[0].outputs[0].text


@pytest.mark.parametrize("command", [[], ["serve"], ["generate"], ["chat"], ["run-batch"], ["bench"]])
def test_help_does_not_import_torch(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "tokenmill", *command, "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert result.stdout.startswith("usage: tokenmill")
    assert "tokenmill.cli.main" in imported and not {"torch", "transformers"} & imported


def test_generate_answers_each_prompt(smol_llm, capsys):
    assert main(["generate", SMOL, *ENGINE, "Name a fruit.", *GREEDY, "Say hello."]) == 0
    out, err = capsys.readouterr()
    assert "\x1b[A" not in err  # cached files get no download bar
    assert out == f"{answer(smol_llm, 'Name a fruit.')}\n{answer(smol_llm, 'Say hello.')}\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_generate_continues_standard_input_as_windows_saves_it(smol_llm, capsys, monkeypatch, encoding):
    feed(monkeypatch, "one\r\ntwo\r\nthree\r\n".encode(encoding))
    assert main(["generate", "--model", SMOL, "--raw", *ENGINE, *GREEDY]) == 0
    assert capsys.readouterr().out == smol_llm.generate("one\ntwo\nthree", greedy(12))[0].outputs[0].text + "\n"


def test_chat_remembers_until_it_is_cleared(smol_llm, capsys, monkeypatch):
    feed(monkeypatch, b"I am Ada.\n\nWho am I?\n" + b"long " * 600 + b"\n/clear\nWho am I?\n")
    assert main(["chat", SMOL, *ENGINE, *GREEDY]) == 0
    out, err = capsys.readouterr()
    first = answer(smol_llm, "I am Ada.")
    assert out == f"{first}\n{answer(smol_llm, 'I am Ada.', first, 'Who am I?')}\n{answer(smol_llm, 'Who am I?')}\n"
    assert "maximum context length is 512" in err
    asked = [[{"role": "user", "content": question}] for question in ("I am Ada.", "Who am I?")]
    asked.append([*asked[0], {"role": "assistant", "content": first}, *asked[1]])
    reasons = [
        result.outputs[0].finish_reason for result in smol_llm.chat(asked, SamplingParams(temperature=0, max_tokens=12))
    ]
    assert err.count("[Cut off") == reasons.count("length") > 0


def test_bench_counts_the_tokens_it_asked_for(tiny, tmp_path):
    workload = ["--num-prompts", "5", "--input-len", "30", "--output-len", "10", "--num-iters", "1"]
    assert main(["bench", "throughput", str(tiny.folder), *ENGINE[:3], *workload, f"--output-json={tmp_path}/out"]) == 0
    figures = json.loads((tmp_path / "out").read_text())
    assert figures["output_tokens_per_s"] / figures["requests_per_s"] == pytest.approx(10, rel=0.01)
    assert figures["total_tokens_per_s"] / figures["requests_per_s"] == pytest.approx(40, rel=0.01)


def test_bench_traces_the_engines_thread(tiny, tmp_path):
    command = ["bench", "latency", str(tiny.folder), *ENGINE[:3], "--input-len", "9", "--output-len", "3", "--profile"]
    assert main([*command, f"{tmp_path}/trace.json"]) == 0
    names = {event.get("name", "") for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert any("attention" in name or name == "_attend" for name in names)
    assert main([*command, f"{tmp_path}/missing/trace.json"]) == 1


def test_mistakes_get_one_line(capsys):
    assert main(["generate", "/no/such/model", "Hi"]) == 1
    assert capsys.readouterr().err.startswith("tokenmill: error: There is no folder '/no/such/model'.")
    assert main(["generate", SMOL, "Hi", "--top-p", "2"]) == 1
    assert "top_p must be a number in (0, 1]" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["chat", SMOL, "--max-modle-len=5"])
    assert "Did you mean --max-model-len?" in capsys.readouterr().err


def test_a_model_is_fetched_with_progress_bars_turned_off():
    command = [sys.executable, "-m", "tokenmill", "doctor", SMOL]
    done = subprocess.run(command, env=os.environ | {"TQDM_DISABLE": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
