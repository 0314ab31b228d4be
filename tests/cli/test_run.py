"""`tokenmill run` and the image's alias, always beside an installed vLLM that must stay as it is."""

import json
import os
import re
import signal
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from servers import serving
from support import reference_greedy

ROOT = Path(__file__).parents[2]
RUN = [sys.executable, "-m", "tokenmill", "run"]
PROMPT = [5, 6, 7, 8]


@pytest.fixture(autouse=True)
def installed_vllm(tmp_path, monkeypatch):
    """A package, its metadata and its command, as pip would leave them."""
    site = tmp_path / "site"
    for name, text in {
        "vllm/__init__.py": "LLM = 'the real one'",
        "vllm/attention.py": "",
        "vllm-0.7.0.dist-info/METADATA": "Name: vllm\nVersion: 0.7.0",
        "bin/vllm": f"#!{sys.executable}\nfrom vllm.entrypoints.cli.main import main\nmain()",
    }.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text)
    (site / "bin/vllm").chmod(0o755)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return site


def call(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def output(*command, **options):
    result = call(*command, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_vllm_program_generates_unchanged(tiny):
    Path("program.py").write_text(f"""
from vllm import LLM, EngineArgs, SamplingParams
from vllm.inputs import TokensPrompt
from vllm.outputs import RequestOutput
from vllm.utils import FlexibleArgumentParser

llm = LLM(**vars(EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args()))
[result] = llm.generate(TokensPrompt(prompt_token_ids={PROMPT}), SamplingParams(temperature=0, max_tokens=6))
assert isinstance(result, RequestOutput)
print(result.outputs[0].token_ids)
""")
    flags = ["--model", tiny.folder, "--skip-tokenizer-init", "--dtype=float32", "--kv-cache-memory-bytes=8M"]
    assert json.loads(output(*RUN, "program.py", *flags, "--enforce-eager")) == reference_greedy(tiny.model, PROMPT, 6)


@pytest.mark.parametrize("program", [["folder/probe.py"], ["-m", "folder.probe"]])
def test_the_program_sees_what_python_would_show_it(program):
    Path("folder").mkdir()
    Path("folder/probe.py").write_text("""
import signal, sys
print(sys.argv, __name__, __file__, sys.path[0], input(), [signal.getsignal(each) for each in signal.Signals])
sys.exit(7)
""")
    arguments = [*program, "--help", "--config", "a_b.c", "--", "", "-m", "two words"]
    ours, pythons = call(*RUN, *arguments, input="typed"), call(sys.executable, *arguments, input="typed")
    assert (ours.returncode, ours.stdout, ours.stderr) == (7, pythons.stdout, "")


def test_a_signal_reaches_the_program_itself():
    code = "import os; print(os.getpid(), flush=True); input()"
    with subprocess.Popen([*RUN, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert int(process.stdout.readline()) == process.pid
        process.terminate()
        assert process.wait() == -signal.SIGTERM


def test_children_get_the_alias_even_without_a_home(installed_vllm, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    monkeypatch.setenv("TMPDIR", str(Path.cwd()))
    Path("parent.py").write_text(f"""
import multiprocessing, subprocess, sys
import vllm

def child(params):
    return vllm.LLM.__module__, params.max_tokens

def usage(*command):
    return subprocess.check_output([*command, "--help"], text=True).split()[1:3]

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(child, [vllm.SamplingParams(max_tokens=3)]) == ("tokenmill.api.llm", 3)
    assert usage("vllm", "serve") == usage({str(installed_vllm / "bin/vllm")!r}, "serve") == ["tokenmill", "serve"]
    assert usage(sys.executable, "-m", "vllm.entrypoints.openai.run_batch") == ["tokenmill", "run-batch"]
    assert usage(sys.executable, "-m", "vllm.entrypoints.cli.main", "bench") == ["tokenmill", "bench"]
    assert subprocess.run([sys.executable, "-m", "vllm.entrypoints.api_server", "--dtype=int8"]).returncode == 1
""")
    assert "Traceback" not in (result := call(*RUN, "parent.py")).stderr
    assert result.returncode == 0 and "tokenmill: error:" in result.stderr


def test_the_names_are_ours_and_missing_ones_say_so():
    Path("names.py").write_text("""
import importlib.metadata, sys
import tokenmill, vllm
from vllm import *
from vllm.engine.async_llm_engine import AsyncLLMEngine as Old
from vllm.v1.engine.async_llm import AsyncLLM

assert Old is AsyncLLM is AsyncLLMEngine is tokenmill.AsyncLLMEngine
assert vllm.lora.request.LoRARequest is tokenmill.LoRARequest
assert vllm.__version__ == importlib.metadata.version("vllm") == "0.35.0" != tokenmill.__version__
assert not hasattr(vllm, "ModelRegistry") and "torch" not in sys.modules
for statement in sys.argv[1:]:
    try:
        exec(statement)
    except (ImportError, AttributeError) as error:
        print(type(error).__name__, error)
""")
    missing = {
        "import vllm.attention": ("ModuleNotFoundError", "vllm.attention"),  # the installed one has it
        "import vllm.engine.scheduler": ("ModuleNotFoundError", "vllm.engine.scheduler"),  # and tokenmill has this
        "from vllm import ModelRegistry": ("ModuleNotFoundError", "vllm.ModelRegistry"),
        "from vllm.config import CacheConfig": ("ModuleNotFoundError", "vllm.config.CacheConfig"),
        "from vllm.entrypoints.api_server import app": ("ModuleNotFoundError", "vllm.entrypoints.api_server.app"),
        "vllm.envs": ("AttributeError", "vllm.envs"),
    }
    printed = output(*RUN, "names.py", *missing)
    assert re.findall(r"(\w+) tokenmill stands in for vllm here, and has no (\S+)\. ", printed) == [*missing.values()]


def test_an_installed_vllm_is_left_alone():
    output(*RUN, "-c", "import vllm")
    code = "import tokenmill.cli.main, tokenmill.entrypoints.vllm_alias, vllm.attention; print(vllm.LLM)"
    assert output(sys.executable, "-c", code) == "the real one\n"
    assert list(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]) == ["tokenmill"]
    assert [path for path in (ROOT / "src").rglob("vllm*") if path.stem == "vllm"] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "Name a script"), (["-I", "x.py"], "-I is not an option"), (["-m", "vllm"], "not a launcher")],
)
def test_mistakes_are_named(arguments, message):
    result = call(*RUN, *arguments)
    assert result.returncode != 0 and message in result.stderr


def test_the_dockerfiles_alias_serves_a_vllm_manifest(tiny, tmp_path, monkeypatch):
    """Runs the Dockerfile's own line, in an environment that borrows this one's packages."""
    venv.create(image := tmp_path / "image", symlinks=True)
    [site] = image.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text("\n".join([str(ROOT / "src"), *sys.path]))
    [line] = re.findall(r"^RUN (.*alias)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    monkeypatch.setenv("VIRTUAL_ENV", str(image))
    monkeypatch.setenv("PATH", str(image / "bin"), prepend=os.pathsep)
    assert "has a vllm already" in call("sh", "-c", line).stderr and not (image / "bin/vllm").exists()
    monkeypatch.delenv("PYTHONPATH")
    output("sh", "-c", line)

    assert output("vllm", "serve", "--help").startswith("usage: tokenmill serve")
    assert output("python3", "-m", "vllm.entrypoints.api_server", "--help").startswith("usage: tokenmill serve")
    monkeypatch.setattr(sys, "executable", "python3")
    flags = ["--model", tiny.folder, "--skip-tokenizer-init", "--enforce-eager"]
    with serving(*flags, launcher=["vllm.entrypoints.openai.api_server"]) as server:
        body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 6, "return_token_ids": True}
        assert server.json("/v1/completions", body)["choices"][0]["token_ids"] == reference_greedy(
            tiny.model, PROMPT, 6
        )
