"""Chooses the prompts that `bench serve` sends, and the length of each reply."""

import argparse
import itertools
import random
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from tokenmill.api.vllm_tokenizers import get_tokenizer
from tokenmill.cli import shared
from tokenmill.cli.bench import dataset_files
from tokenmill.cli.bench.dataset_files import Entry
from tokenmill.cli.bench.workload import DEFAULT_NUM_PROMPTS, WORDS, Workload
from tokenmill.core import checks
from tokenmill.core.errors import ConfigError
from tokenmill.core.model_files import expand_home

_FILE_FLAGS = {"dataset_path": None, "no_oversample": False, "disable_shuffle": False, "skip_chat_template": False}
_RANDOM_FLAGS = {"input_len": None, "prefix_len": None, "random_range_ratio": 0, "token_ids": False, "vocab_size": None}
_CATEGORY_FLAG = {"spec_bench_category": None}
# The flags that each dataset takes, with their defaults. It refuses those of the others.
_FLAGS: dict[str, dict[str, Any]] = {
    "random": _RANDOM_FLAGS,
    "prefix_repetition": {**_RANDOM_FLAGS, "prefix_repetition_num_prefixes": None},
    "sharegpt": _FILE_FLAGS,
    "custom": _FILE_FLAGS,
    "spec_bench": {**_FILE_FLAGS, **_CATEGORY_FLAG},
    "speed_bench": {**_FILE_FLAGS, **_CATEGORY_FLAG, "speed_bench_dataset_subset": None},
}

# These numbers are vLLM's, so that both tools choose the same requests from a file.
_DEFAULT_OUTPUT_LENS = {"custom": 256, "spec_bench": 256, "speed_bench": 4096}
_SHAREGPT_MIN_LEN = 4
_SHAREGPT_MAX_PROMPT_LEN = 1024
_SHAREGPT_MAX_TOTAL_LEN = 2048


class Request(NamedTuple):
    prompt: str | list[int]
    output_len: int


def open_dataset(args: argparse.Namespace, is_chat: bool) -> "RandomDataset | FileDataset":
    """Check the flags, and read the file if there is one."""
    name = args.dataset_name
    if name not in _FLAGS:
        raise ConfigError(
            f"--dataset-name must be one of {', '.join(_FLAGS)}, got {name!r}. "
            'For other text, write lines such as {"prompt": TEXT} to a file, and use custom.'
        )
    others = {flag: default for flags in _FLAGS.values() for flag, default in flags.items() if flag not in _FLAGS[name]}
    shared.refuse_flags(args, others, f"--dataset-name {name}")
    if "dataset_path" in _FLAGS[name]:
        return FileDataset(args, is_chat)
    return RandomDataset(args, is_chat)


class RandomDataset:
    ignores_eos = True  # what a model makes of nonsense says nothing about real lengths

    def __init__(self, args: argparse.Namespace, is_chat: bool) -> None:
        if args.token_ids and is_chat:
            raise ConfigError("--token-ids needs /v1/completions, since a chat takes only text.")
        if args.vocab_size is not None and not args.token_ids:
            raise ConfigError("--vocab-size needs --token-ids.")
        vocab_size = checks.integer("--vocab-size", 32000 if args.vocab_size is None else args.vocab_size, 1, 2**31)
        self._token_ids = range(vocab_size) if args.token_ids else None
        self._workload = Workload.from_cli_args(args)
        self._seed = args.seed

    def draw(self, model: str) -> list[Request]:
        token_rng = random.Random(self._seed)  # without a seed, a rerun finds nothing in the server's prefix cache
        if self._token_ids:
            return [Request(ids, length) for ids, length in self._workload.draw(self._token_ids, token_rng)]
        return [Request(" ".join(words), length) for words, length in self._workload.draw(WORDS, token_rng)]


class FileDataset:
    def __init__(self, args: argparse.Namespace, is_chat: bool) -> None:
        self._args = args
        self.ignores_eos: bool = args.ignore_eos
        self._is_sharegpt = args.dataset_name == "sharegpt"
        self._needs_template = not (self._is_sharegpt or is_chat or args.skip_chat_template)
        # -1 stands for all of the file's prompts, and for the file's own lengths.
        self._num_prompts = _count("--num-prompts", args.num_prompts, DEFAULT_NUM_PROMPTS)
        self._output_len = _count("--output-len", args.output_len, _DEFAULT_OUTPUT_LENS.get(args.dataset_name))
        self._entries = self._read()
        if not args.disable_shuffle:  # always seeded, since other prompts would have other lengths
            random.Random(args.seed or 0).shuffle(self._entries)

    def _read(self) -> list[Entry]:
        args = self._args
        if args.dataset_path is None:
            raise ConfigError(f"--dataset-name {args.dataset_name} needs --dataset-path.")
        path = expand_home(args.dataset_path)
        if args.dataset_name == "speed_bench":
            path /= f"{args.speed_bench_dataset_subset or 'qualitative'}.jsonl"
        entries = dataset_files.read_sharegpt(path) if self._is_sharegpt else dataset_files.read_lines(path)
        if not entries:
            raise ConfigError(f"{path} has no prompts in the format of --dataset-name {args.dataset_name}.")
        if category := args.spec_bench_category:
            known = sorted({entry.category for entry in entries if entry.category})
            if category not in known:
                raise ConfigError(f"{path} has no category {category!r}. It has: {', '.join(known) or 'none'}.")
            entries = [entry for entry in entries if entry.category == category]
        return entries

    def draw(self, model: str) -> list[Request]:
        """`model` is the folder or id whose tokenizer is used, unless --tokenizer names another."""
        tokenizer = self._load_tokenizer(model) if self._is_sharegpt or self._needs_template else None
        usable = self._sharegpt_requests(tokenizer) if self._is_sharegpt else self._line_requests(tokenizer)
        requests = list(itertools.islice(usable, self._num_prompts))
        if not requests:
            raise ConfigError(
                f"No conversation has a prompt of {_SHAREGPT_MIN_LEN} to {_SHAREGPT_MAX_PROMPT_LEN} tokens, and at "
                f"most {_SHAREGPT_MAX_TOTAL_LEN} with its reply. --dataset-name custom has no such limits."
            )
        if self._num_prompts and len(requests) < self._num_prompts and not self._args.no_oversample:
            note = f"The file has only {len(requests)} usable prompts. Repeats of them will hit the prefix cache."
            print(note, file=sys.stderr)
            return list(itertools.islice(itertools.cycle(requests), self._num_prompts))
        return requests

    def _load_tokenizer(self, model: str) -> Any:
        args = self._args
        name = args.tokenizer or model
        try:
            return get_tokenizer(name, tokenizer_mode=args.tokenizer_mode, trust_remote_code=args.trust_remote_code)
        except ConfigError as error:
            raise ConfigError(f"This dataset needs the model's tokenizer: name it with --tokenizer. {error}") from None

    def _sharegpt_requests(self, tokenizer: Any) -> Iterator[Request]:
        for entry in self._entries:
            prompt_len = len(tokenizer.encode(entry.prompt, verbose=False))
            output_len = self._output_len or len(tokenizer.encode(entry.reply, verbose=False))
            is_short = prompt_len < _SHAREGPT_MIN_LEN or (output_len < _SHAREGPT_MIN_LEN and not self._output_len)
            is_long = prompt_len > _SHAREGPT_MAX_PROMPT_LEN or prompt_len + output_len > _SHAREGPT_MAX_TOTAL_LEN
            if not is_short and not is_long:
                yield Request(entry.prompt, output_len)

    def _line_requests(self, tokenizer: Any) -> Iterator[Request]:
        if self._needs_template and not tokenizer.chat_template:
            raise ConfigError("The model has no chat template. Add --skip-chat-template.")
        for entry in self._entries:
            output_len = checks.integer("Each line's output_tokens", self._output_len or entry.output_len, 1)
            prompt = entry.prompt
            if self._needs_template:
                messages = [{"role": "user", "content": prompt}]
                prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            yield Request(prompt, output_len)


def _count(flag: str, value: int | None, default: int | None) -> int | None:
    if value is None:
        return default
    return None if value == -1 else checks.integer(flag, value, 1)
