"""Lists the public surface. To add what is new to released.json: PYTHONPATH=tests python -m surface.listing"""

import argparse
import dataclasses
import enum
import importlib
import inspect
import json
import tempfile
from pathlib import Path
from unittest import mock

from servers import serving
from support import SMOL, save_tiny, start

import tokenmill
from tokenmill.api.vllm_modules import MODULES
from tokenmill.cli import main, parsing

RELEASED = Path(__file__).with_name("released.json")
DRAFTER = {"method": "ngram", "num_speculative_tokens": 2}


def read_released():
    return {owner: set(names) for owner, names in json.loads(RELEASED.read_text()).items()}


def list_surface(model_folder):
    """Return the names that each module, class, function, command and route offers."""
    surface = _python() | _commands() | _server(model_folder)
    llm = start(model_folder, speculative_config=DRAFTER)
    surface["LLM.get_metrics"] = {metric.name for metric in llm.get_metrics()}
    return surface


def _python():
    surface = {}
    for path, names in {"": tokenmill.__all__, **MODULES}.items():
        module = importlib.import_module(f"tokenmill.{path}".rstrip("."))
        surface[module.__name__] = set(names)
        for value in (getattr(module, name) for name in names):
            if inspect.isclass(value) and value.__module__.startswith("tokenmill"):
                surface |= _members(value)
    return surface


def _members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("tokenmill")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    names = {name for name in names if not name.startswith("_")}
    surface = {cls.__name__: names}
    if not issubclass(cls, enum.Enum | dict) and inspect.isfunction(cls.__init__):
        surface[f"{cls.__name__}()"] = _parameters(cls)
    for name in names:
        if inspect.isroutine(member := getattr(cls, name, None)):
            surface[f"{cls.__name__}.{name}()"] = _parameters(member)
    return surface


def _parameters(function):
    """A parameter is listed as `name`, as `name@place` if it may be passed by place, and as `name?` if optional."""
    names = set()
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            names.add("**")
            continue
        names.add(parameter.name)
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            names.add(f"{parameter.name}@{place}")
        if parameter.default not in (parameter.empty, dataclasses.MISSING):
            names.add(f"{parameter.name}?")
    return names


def _commands():
    surface = {"commands": set(main._COMMANDS)}
    for name in surface["commands"] - {"run"}:  # the flags after `run` are its program's
        with mock.patch.object(parsing, "parse", side_effect=KeyboardInterrupt) as parse:
            main.main([name])
        parser: argparse.ArgumentParser = parse.call_args.args[0]
        surface[f"tokenmill {name}"] = {flag for flag in parser._option_string_actions if "_" not in flag}
    return surface


def _server(model_folder):
    env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    flags = ["--tokenizer", SMOL, "--enable-lora", "--speculative-config", json.dumps(DRAFTER)]
    with serving(model_folder, *flags, env=env) as server:
        described = server.json("/openapi.json")
        metrics = {sample.name for sample in server.samples() if ":" in sample.name}
    surface = {"/metrics": {name for name in metrics if not name.endswith("_created")}}
    for path, methods in described["paths"].items():
        for method, route in methods.items():
            body = route.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            surface[f"{method.upper()} {path}"] = _fields(body, described["components"]["schemas"])
    return surface


def _fields(schema, definitions):
    if "$ref" in schema:
        return _fields(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return set(schema.get("properties", ())).union(*(_fields(each, definitions) for each in schema.get("anyOf", ())))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        current = list_surface(save_tiny(Path(folder), "llama").folder)
    released = read_released() if RELEASED.exists() else {}
    merged = {owner: sorted(current.get(owner, set()) | released.get(owner, set())) for owner in current | released}
    lines = [f"  {json.dumps(owner)}: {json.dumps(names)}" for owner, names in sorted(merged.items())]
    RELEASED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
