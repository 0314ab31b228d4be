"""Answer an OpenAI batch file. A rerun goes on where the last one ended."""

import argparse
from pathlib import Path

from tokenmill.cli import serve, shared
from tokenmill.settings import flags
from tokenmill.settings.server import ServerArgs

USAGE = "tokenmill run-batch MODEL -i INPUT.jsonl -o OUTPUT.jsonl [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-i", "--input-file", "--input_file", type=Path, required=True, metavar="FILE")
    parser.add_argument("-o", "--output-file", "--output_file", type=Path, required=True, metavar="FILE")
    parser.add_argument("--overwrite", action="store_true", help="start again, whatever the output file holds")
    serve.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from tokenmill.server.batch.run import run_batch

    shared.refuse_flags(args, {"headless": False}, "run-batch. Run `tokenmill serve --headless` on the other nodes")
    server_args = flags.read_flags(ServerArgs, args)
    run_batch(shared.engine_args(args), server_args, args.input_file, args.output_file, args.overwrite)
