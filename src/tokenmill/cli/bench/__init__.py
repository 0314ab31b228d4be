"""Measure throughput and latency on random prompts, offline or against a server."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

from tokenmill.cli import shared
from tokenmill.cli.bench import offline
from tokenmill.cli.bench.workload import Workload
from tokenmill.core.errors import ConfigError, InvalidRequestError, RequestFailedError
from tokenmill.settings.args import EngineArgs

USAGE = "tokenmill bench {throughput,latency} MODEL [options]\n       tokenmill bench serve [MODEL] [options]"

# Engine flags that vLLM's `bench serve` has too. Those of the tokenizer do nothing, since the server counts the tokens.
_CLIENT_FLAGS = {"model", "served_model_name", "seed", "tokenizer", "tokenizer_mode", "trust_remote_code"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = ["throughput", "latency", "serve"]
    parser.add_argument("kind", choices=kinds, help="many requests at once, by default one, or many sent to a server")
    shared.add_model_arguments(parser)
    parser.set_defaults(seed=None)  # serve must tell a given seed from none
    _add_workload_arguments(parser)
    _add_serve_arguments(parser)


def _add_workload_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("workload").add_argument
    add("--num-prompts", "--batch-size", type=int, metavar="N", help="per run (default: 256, or 1 for latency)")
    for name, default, description in (
        ("input-len", 512, "tokens per prompt"),
        ("output-len", 128, "tokens per reply"),
        ("prefix-len", 0, "more tokens that all prompts start with"),
    ):
        description += f" (default: {default})"
        add(f"--{name}", f"--random-{name}", type=int, default=default, metavar="N", help=description)
    add("--random-range-ratio", type=float, default=0, metavar="R", help="lengths vary by this share (default: 0)")
    add("--temperature", type=float, default=0, metavar="T", help="(default: 0)")
    add("--num-iters", type=int, metavar="N", help="offline: timed runs, after one that warms up (default: 3)")
    add("--output-json", type=Path, metavar="FILE", help="also write the figures here")
    add(
        "--profile",
        type=Path,
        nargs="?",
        const=Path("trace.json"),
        metavar="FILE",
        help="offline: trace one more run, for ui.perfetto.dev (default: trace.json)",
    )
    # vLLM's commands pass these to ask for what always happens here.
    add("--dataset-name", choices=["random"], help=argparse.SUPPRESS)
    add("--ignore-eos", action="store_true", help=argparse.SUPPRESS)


def _add_serve_arguments(parser: argparse.ArgumentParser) -> None:
    about = "MODEL is by default the server's first. Prompts differ at every call, unless --seed is given."
    add = parser.add_argument_group("serve", about).add_argument
    serve_flags = [
        add("--base-url", metavar="URL", help="with or without /v1 (default: http://127.0.0.1:8000)"),
        add("--host", metavar="HOST", help="instead of --base-url"),
        add("--port", type=int, metavar="N", help="instead of --base-url"),
        add("--endpoint", metavar="PATH", help="/v1/completions (the default) or /v1/chat/completions"),
        add("--api-key", metavar="KEY", help="(default: OPENAI_API_KEY)"),
        add("--max-concurrency", type=int, metavar="N", help="the most requests in flight (default: all)"),
        add("--request-rate", type=float, metavar="R", help="Poisson arrivals per second (default: inf, all at once)"),
        add("--token-ids", action="store_true", default=None, help="send random token ids instead of common words"),
        add("--vocab-size", type=int, metavar="N", help="--token-ids stay below this (default: 32000)"),
        add("--backend", choices=["vllm", "openai", "openai-chat"], help=argparse.SUPPRESS),
    ]
    parser.set_defaults(serve_flags=[flag.dest for flag in serve_flags])


def run(args: argparse.Namespace) -> None:
    workload = Workload.from_cli_args(args)
    _refuse_other_kinds_flags(args)
    if args.kind != "serve":
        _report(offline.measure(args, workload), args.output_json)
        return

    from tokenmill.cli.bench import serving  # aiohttp would slow the start of every command

    figures = serving.measure(args, workload)
    _report(figures, args.output_json)
    if num_failed := figures["num_failed"]:
        raise RequestFailedError(
            f"{num_failed} of {workload.num_prompts} requests failed. The first: {figures['first_error']}"
        )


def _refuse_other_kinds_flags(args: argparse.Namespace) -> None:
    """The kinds share one parser, and a flag that is silently ignored would mislabel the figures."""
    if args.kind == "serve":
        engine_fields = dataclasses.fields(EngineArgs)
        defaults = {field.name: field.default for field in engine_fields if field.name not in _CLIENT_FLAGS}
        defaults |= {"num_iters": None, "profile": None}
    else:
        defaults = dict.fromkeys(args.serve_flags)
    for name, default in defaults.items():
        if getattr(args, name) != default:
            raise ConfigError(f"--{name.replace('_', '-')} does not apply to bench {args.kind}.")


def _report(figures: dict[str, Any], path: Path | None) -> None:
    width = max(map(len, figures)) + 2
    for name, value in figures.items():
        if value is not None:
            print(f"{name:{width}}{value}")
    if path:
        try:
            path.write_text(json.dumps(figures, indent=2) + "\n")
        except OSError as error:
            raise InvalidRequestError(f"--output-json could not be written: {error}") from error
