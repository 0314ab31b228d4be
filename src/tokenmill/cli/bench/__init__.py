"""Measure throughput and latency, offline or against a server."""

import argparse
import json
from pathlib import Path
from typing import Any

from tokenmill.cli.bench import flags, offline
from tokenmill.core.errors import InvalidRequestError, RequestFailedError

USAGE = "tokenmill bench {throughput,latency} MODEL [options]\n       tokenmill bench serve [MODEL] [options]"

add_arguments = flags.add_arguments


def run(args: argparse.Namespace) -> None:
    flags.refuse_other_kinds_flags(args)
    if args.kind == "serve":
        _run_against_server(args)
    else:
        _report(offline.measure(args), args.output_json)


def _run_against_server(args: argparse.Namespace) -> None:
    # aiohttp would slow the start of every command.
    from tokenmill.cli.bench import serving
    from tokenmill.cli.bench.figures import Selection, summarize
    from tokenmill.cli.bench.saved_result import ResultFile

    selection = Selection.from_cli_args(args)
    result_file = ResultFile(args)
    measured = serving.measure(args)
    figures = {
        "model": measured.model,
        **summarize(measured.replies, measured.run_s, selection),
        "client_cpu_share": round(measured.cpu_s / measured.run_s, 3),
    }
    _report(figures, args.output_json)
    result_file.save(measured.model, measured.replies, measured.run_s, selection)
    if num_failed := figures["num_failed"]:
        raise RequestFailedError(
            f"{num_failed} of {len(measured.replies)} requests failed. The first: {figures['first_error']}"
        )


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
