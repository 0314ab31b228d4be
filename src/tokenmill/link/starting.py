"""Starts an engine where it belongs, and meanwhile reads what the caller's side needs of the model."""

import functools
import gc
from typing import Any, NamedTuple

from tokenmill.core.config import EngineInfo
from tokenmill.core.errors import ConfigError, EngineDeadError
from tokenmill.core.gpus import has_gpu
from tokenmill.core.imports import large_imports
from tokenmill.core.messages import Died, Ready, Start
from tokenmill.core.model_files import fetch, read_json
from tokenmill.link.client import EngineClient, ThreadClient
from tokenmill.link.lockstep import join_group
from tokenmill.link.replicas import Replicas
from tokenmill.link.supervisor import Supervisor
from tokenmill.settings.frontend_config import FrontendConfig
from tokenmill.settings.sampling_defaults import GENERATION_CONFIG, read_sampling_defaults
from tokenmill.text.parsers.choice import Parsers, choose_parsers
from tokenmill.text.tokens.tokenizer import Tokenizer


class Started(NamedTuple):
    client: EngineClient
    info: EngineInfo
    tokenizer: Tokenizer | None
    parsers: Parsers
    sampling_defaults: dict[str, Any]


def start_engine(config: FrontendConfig, offline: bool) -> Started:
    engine = config.engine
    in_process = runs_in_process(config, offline)
    new_client = functools.partial(_new_client, in_process, num_replicas=engine.parallelism.data)
    client = join_group(config.launch, new_client) if config.launch and config.launch.group_size > 1 else new_client()
    try:
        if not in_process:  # a child starts while the files are read here
            client.send([Start(engine)])
        folder = fetch(engine.source, ("config.json", GENERATION_CONFIG))
        read_json(folder / "config.json")  # only to report the likeliest mistake first
        sampling_defaults = read_sampling_defaults(config, folder)
        tokenizer = _load_tokenizer(config)
        if in_process:  # a thread cannot be interrupted, so its weights are downloaded here
            with large_imports():
                from tokenmill.executor.local import download_weights
            download_weights(engine)
            client.send([Start(engine)])
        parsers = Parsers()
        if tokenizer:
            parsers = choose_parsers(tokenizer, config.reasoning_parser, config.tool_call_parser)
        if offline and not in_process:  # after the imports a full collection is due, and here it delays nothing
            gc.collect()
        info = _wait_until_ready(client)
    except BaseException:
        client.close()
        raise
    return Started(client, info, tokenizer, parsers, sampling_defaults)


def runs_in_process(config: FrontendConfig, offline: bool) -> bool:
    engine = config.engine
    # Ctrl+C can end a process that waits for its ranks or for Mooncake, but not a thread.
    layout = engine.parallelism
    if layout.num_workers > 1 or layout.node or (engine.kv_transfer and engine.kv_transfer.mooncake):
        return False
    if config.engine_in_process is None:
        return offline and (engine.device == "cpu" or not has_gpu())
    return config.engine_in_process


def _new_client(in_process: bool, num_replicas: int) -> EngineClient:
    if in_process:
        return ThreadClient()
    return Replicas(num_replicas) if num_replicas > 1 else Supervisor()


def _load_tokenizer(config: FrontendConfig) -> Tokenizer | None:
    if config.tokenizer is None:
        return None
    folder = fetch(config.tokenizer)
    with large_imports():
        return Tokenizer.load(folder, config.engine.trust_remote_code)


def _wait_until_ready(client: EngineClient) -> EngineInfo:
    event = client.events.get()
    if isinstance(event, Died):
        error_type = ConfigError if event.bad_config else EngineDeadError
        raise error_type(event.message)
    assert isinstance(event, Ready)
    return event.info
