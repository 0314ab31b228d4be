"""The random requests that every kind of benchmark sends."""

import argparse
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Self, TypeVar

from tokenmill.core import checks

Token = TypeVar("Token", int, str)

DEFAULT_NUM_PROMPTS = 256

# Common enough to be one token each, after a space, in the usual vocabularies.
_WORDS = """
about after again air all also always animal answer area back bad bank bed before best big black blue board body book
both box boy bring build call car care case change child city class close cold color come cost country cut dark day
deep door down draw early earth east end even every eye face fact fall family far fast field find fire first fish food
form free friend full game girl give good great green ground group grow half hand hard head hear heart help high hold
home horse hour house idea keep kind king know land large last late learn leave letter life light line list little live
long look love low make man many map mind money month more morning move music name near need never new next night north
note number often old open order other page paper part people place plan plant play point power question read real red
rest right river road rock room run same school sea second see short show side small song sound south space stand star
start state still stop story street strong sun table take talk team tell thing think time today town tree true turn
under voice walk wall warm watch water way week west white wind woman wood word work world write year young
"""
WORDS = _WORDS.split()


class RandomRequest(NamedTuple, Generic[Token]):
    prompt: list[Token]
    output_len: int


@dataclass(frozen=True)
class Workload:
    num_prompts: int
    input_len: int
    output_len: int
    prefix_len: int
    range_ratio: float
    temperature: float
    num_prefixes: int

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        def count(name: str, default: int, low: int = 1) -> int:
            value = getattr(args, name)
            return checks.integer(f"--{name.replace('_', '-')}", default if value is None else value, low)

        repeats = args.dataset_name == "prefix_repetition"
        return cls(
            num_prompts=count("num_prompts", 1 if args.kind == "latency" else DEFAULT_NUM_PROMPTS),
            input_len=count("input_len", 256 if repeats else 512),
            output_len=count("output_len", 128),
            prefix_len=count("prefix_len", 256 if repeats else 0, low=0),
            num_prefixes=count("prefix_repetition_num_prefixes", 10 if repeats else 1),
            range_ratio=checks.number("--random-range-ratio", args.random_range_ratio, 0, 1),
            temperature=checks.number("--temperature", args.temperature, 0),
        )

    @property
    def max_request_len(self) -> int:
        return self.prefix_len + round((self.input_len + self.output_len) * (1 + self.range_ratio))

    def draw(self, vocabulary: Sequence[Token], token_rng: random.Random) -> list[RandomRequest[Token]]:
        """The lengths are the same at every call, so that runs compare. `token_rng` decides only the content."""
        length_rng = random.Random(0)

        def vary(length: int) -> int:
            factor = length_rng.uniform(1 - self.range_ratio, 1 + self.range_ratio)
            return max(1, int(length * factor))

        prefixes = [token_rng.choices(vocabulary, k=self.prefix_len) for _ in range(self.num_prefixes)]
        prompts = [
            prefixes[index % self.num_prefixes] + token_rng.choices(vocabulary, k=vary(self.input_len))
            for index in range(self.num_prompts)
        ]
        return [RandomRequest(prompt=prompt, output_len=vary(self.output_len)) for prompt in prompts]
