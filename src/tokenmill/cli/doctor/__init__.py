"""Show the hardware, the versions and the kernels, and whether a model fits. No weights are fetched."""

import argparse
import dataclasses
import textwrap
from collections.abc import Iterable

from tokenmill.cli import shared
from tokenmill.settings.args import EngineArgs
from tokenmill.settings.translate import translate

USAGE = "tokenmill doctor [MODEL] [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from tokenmill.cli.doctor import fit, machine  # they import torch

    has_model = bool(shared.named_model(args))
    given = shared.engine_args(args) if has_model else dataclasses.replace(EngineArgs.from_cli_args(args), model=".")
    config = translate(given).engine
    _show(machine.describe(config))
    if has_model:
        print()
        _show(fit.describe(config))


def _show(facts: Iterable[tuple[str, str]]) -> None:
    """Print each fact as it comes, so that an error follows what is known."""
    for label, text in facts:
        lines = textwrap.wrap(text, 108, break_long_words=False, break_on_hyphens=False)
        print(f"{label:10}" + f"\n{'':10}".join(lines), flush=True)
