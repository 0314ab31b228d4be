"""The flags of `bench`. Its three kinds share one parser, so each refuses those of the others."""

import argparse
import json
import math
from pathlib import Path

from tokenmill.cli import shared
from tokenmill.core import checks

DEFAULT_TRACE = Path("trace.json")
SAMPLING_FLAGS = {
    "top_p": float,
    "top_k": int,
    "min_p": float,
    "frequency_penalty": float,
    "presence_penalty": float,
    "repetition_penalty": float,
}

# Engine flags that vLLM's `bench serve` has too.
_CLIENT_FLAGS = ("model", "served_model_name", "seed", "tokenizer", "tokenizer_mode", "trust_remote_code")
_DATASETS = ("random", "sharegpt", "custom", "spec-bench", "speed-bench", "prefix-repetition")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = ["throughput", "latency", "serve"]
    parser.add_argument("kind", choices=kinds, help="many requests at once, by default one, or many sent to a server")
    _add_workload_arguments(parser)
    serve_flags = [
        *_add_server_arguments(parser),
        *_add_traffic_arguments(parser),
        *_add_dataset_arguments(parser),
        *_add_result_arguments(parser),
    ]
    shared.add_model_arguments(parser)  # last, since the help is in this order
    parser.set_defaults(seed=None)  # serve must tell a given seed from none
    parser.set_defaults(serve_defaults=tuple((flag.dest, flag.default) for flag in serve_flags))


def refuse_other_kinds_flags(args: argparse.Namespace) -> None:
    """A flag that is silently ignored would mislabel the figures."""
    if args.kind == "serve":
        defaults = shared.engine_defaults(*_CLIENT_FLAGS) | {"num_iters": None}
    else:
        defaults = dict(args.serve_defaults)
    shared.refuse_flags(args, defaults, f"bench {args.kind}")


def read_pairs(flag: str, items: list[str] | None) -> dict[str, str]:
    pairs = {}
    for item in items or []:
        key, equals, value = item.partition("=")
        if not equals or not key.strip() or not item.isprintable():
            raise checks.refuse(flag, "KEY=VALUE, on one line", key)  # a header's value may be a secret
        pairs[key.strip()] = value.strip()
    return pairs


def _add_workload_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("workload").add_argument
    add("--num-prompts", "--batch-size", type=int, metavar="N", help="per run (default: 256, or 1 for latency)")
    add("--input-len", "--random-input-len", type=int, metavar="N", help="tokens per prompt (default: 512)")
    add("--output-len", type=int, metavar="N", help="tokens per reply (default: 128, or the dataset's)")
    add("--prefix-len", "--random-prefix-len", type=int, metavar="N", help="more tokens that prompts start with")
    add("--random-range-ratio", type=float, default=0, metavar="R", help="lengths vary by this share (default: 0)")
    add("--temperature", type=float, default=0, metavar="T", help="(default: 0)")
    add("--ignore-eos", action="store_true", help="replies reach their full length, as they do for random prompts")
    add("--num-iters", type=int, metavar="N", help="offline: timed runs, after one that warms up (default: 3)")
    add("--output-json", type=Path, metavar="FILE", help="also write the printed figures here")
    add(
        "--profile",
        type=Path,
        nargs="?",
        const=DEFAULT_TRACE,
        metavar="FILE",
        help="offline: trace one more run, for ui.perfetto.dev (default: trace.json); serve: have the server trace it",
    )
    # vLLM has flags of its own for each dataset's lengths.
    add(*(f"--{name}-output-len" for name in _DATASETS), dest="output_len", type=int, help=argparse.SUPPRESS)
    add("--prefix-repetition-prefix-len", dest="prefix_len", type=int, help=argparse.SUPPRESS)
    add("--prefix-repetition-suffix-len", dest="input_len", type=int, help=argparse.SUPPRESS)
    add("--disable-tqdm", action="store_true", help=argparse.SUPPRESS)  # there is no progress bar


def _add_server_arguments(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    about = "MODEL is by default the server's first. Of the engine's flags, serve takes --seed and the tokenizer's."
    add = parser.add_argument_group("serve: the server", about).add_argument
    return [
        add("--base-url", metavar="URL", help="with or without /v1 (default: http://127.0.0.1:8000)"),
        add("--host", metavar="HOST", help="instead of --base-url"),
        add("--port", type=int, metavar="N", help="instead of --base-url"),
        add("--endpoint", metavar="PATH", help="/v1/completions (the default) or /v1/chat/completions"),
        add("--backend", choices=["vllm", "openai", "openai-chat"], default="openai", help=argparse.SUPPRESS),
        add("--api-key", metavar="KEY", help="(default: OPENAI_API_KEY)"),
        add("--header", nargs="*", metavar="KEY=VALUE", help="more HTTP headers"),
        add("--ready-check-timeout-sec", type=float, default=0, metavar="S", help="wait this long for it to start"),
    ]


def _add_traffic_arguments(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    add = parser.add_argument_group("serve: the requests").add_argument
    return [
        add("--max-concurrency", type=int, metavar="N", help="the most requests in flight (default: all)"),
        add("--request-rate", type=float, default=math.inf, metavar="R", help="per second (default: all at once)"),
        add("--burstiness", type=float, default=1.0, metavar="B", help="1 is Poisson, less is burstier, inf is even"),
        add("--num-warmups", type=int, default=0, metavar="N", help="requests to send before the clock starts"),
        *(add(f"--{name.replace('_', '-')}", type=kind, metavar="N") for name, kind in SAMPLING_FLAGS.items()),
        add("--extra-body", type=json.loads, metavar="JSON", help="more fields for every request"),
    ]


def _add_dataset_arguments(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    about = "Random prompts differ at every call, unless --seed is given."
    add = parser.add_argument_group("serve: the prompts", about).add_argument
    names = "random (the default), prefix_repetition, or a file: sharegpt, custom, spec_bench or speed_bench"
    return [
        add("--dataset-name", default="random", metavar="NAME", help=names),
        add("--dataset-path", metavar="PATH", help="the file, or speed_bench's folder"),
        add("--no-oversample", action="store_true", help="send fewer prompts rather than repeat the file's"),
        add("--disable-shuffle", action="store_true", help="keep the file's order"),
        add("--skip-chat-template", action="store_true", help="send a JSONL file's prompts as they are"),
        add("--spec-bench-category", "--speed-bench-category", metavar="NAME", help="only lines of this category"),
        add("--speed-bench-dataset-subset", metavar="NAME", help="(default: qualitative)"),
        add("--prefix-repetition-num-prefixes", type=int, metavar="N", help="(default: 10)"),
        add("--token-ids", action="store_true", help="send random token ids instead of common words"),
        add("--vocab-size", type=int, metavar="N", help="--token-ids stay below this (default: 32000)"),
    ]


def _add_result_arguments(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    add = parser.add_argument_group("serve: the result").add_argument
    return [
        add("--percentile-metrics", metavar="LIST", help="the latencies to report (default: ttft,tpot,itl,e2el)"),
        add("--metric-percentiles", default="99", metavar="LIST", help="besides the median (default: 99)"),
        add("--goodput", nargs="+", metavar="NAME:MS", help="also count the requests within limits such as ttft:500"),
        add("--save-result", action="store_true", help="write a JSON file with vLLM's keys"),
        add("--append-result", action="store_true", help="the same, as one more line of the file"),
        add("--save-detailed", action="store_true", help="include each request's times, text and error"),
        add("--result-dir", metavar="FOLDER", help="(default: the current one)"),
        add("--result-filename", metavar="FILE", help="(default: made from the label, rate, model and date)"),
        add("--label", metavar="TEXT", help="names the run in the file"),
        add("--metadata", nargs="*", metavar="KEY=VALUE", help="more keys for the file"),
    ]
