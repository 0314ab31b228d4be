"""Starts an engine where it belongs, and meanwhile reads what the caller's side needs of the model."""

from typing import Any, NamedTuple

from tokenmill.core.config import EngineInfo
from tokenmill.core.errors import ConfigError, EngineDeadError
from tokenmill.core.messages import Died, Ready, Start
from tokenmill.core.model_files import fetch, fetch_weights, read_json
from tokenmill.link.client import EngineClient, ThreadClient, has_gpu
from tokenmill.link.replicas import Replicas
from tokenmill.link.supervisor import Supervisor
from tokenmill.settings.sampling_defaults import GENERATION_CONFIG, read_sampling_defaults
from tokenmill.settings.translate import FrontendConfig
from tokenmill.text.tokenizer import Tokenizer


class Started(NamedTuple):
    client: EngineClient
    info: EngineInfo
    tokenizer: Tokenizer | None
    sampling_defaults: dict[str, Any]


def start_engine(config: FrontendConfig, offline: bool) -> Started:
    engine, in_process = config.engine, runs_in_process(config, offline)
    num_replicas = engine.parallelism.data
    client: EngineClient = (
        ThreadClient() if in_process else Replicas(num_replicas) if num_replicas > 1 else Supervisor()
    )
    try:
        folder = fetch(engine.source, ("config.json", GENERATION_CONFIG))
        read_json(folder / "config.json")  # the likeliest mistake, first
        sampling_defaults = read_sampling_defaults(config, folder)
        # A child starts while the tokenizer loads. A thread would gain nothing, and cannot be interrupted,
        # so its weights are downloaded here.
        if not in_process:
            client.send([Start(engine)])
        tokenizer = Tokenizer.load(fetch(config.tokenizer), config.trust_remote_code) if config.tokenizer else None
        if in_process:
            if engine.load_format != "dummy":
                fetch_weights(engine.source, engine.load_format)
            client.send([Start(engine)])
        if isinstance(event := client.events.get(), Died):
            raise (ConfigError if event.bad_config else EngineDeadError)(event.message)
    except BaseException:
        client.close()
        raise
    assert isinstance(event, Ready)
    return Started(client, event.info, tokenizer, sampling_defaults)


def runs_in_process(config: FrontendConfig, offline: bool) -> bool:
    engine = config.engine
    # Ctrl+C can end a process that waits for its ranks or for Mooncake, but not a thread.
    if engine.parallelism.num_workers > 1 or (engine.kv_transfer and engine.kv_transfer.mooncake):
        return False
    if config.engine_in_process is None:
        return offline and (engine.device == "cpu" or not has_gpu())
    return config.engine_in_process
