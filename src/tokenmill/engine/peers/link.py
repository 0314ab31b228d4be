"""An engine's side of disaggregated prefill: a producer, a consumer, or both."""

from tokenmill.core.config import EngineConfig
from tokenmill.engine.peers.consumer import Consumer
from tokenmill.engine.peers.mooncake import MooncakeLink
from tokenmill.engine.peers.producer import Producer
from tokenmill.engine.peers.wire import NUM_STREAMS, Terms
from tokenmill.engine.scheduler import Scheduler
from tokenmill.executor.base import Executor


def connect(scheduler: Scheduler, config: EngineConfig, executor: Executor) -> None:
    terms = Terms(config, executor)
    buffers = [
        terms.new_buffer(terms.piece_bytes) for _ in range(NUM_STREAMS)
    ]  # pinning them later would hold up a step
    del buffers
    link = MooncakeLink(terms) if terms.settings.mooncake else None
    if terms.settings.listens_at:
        host, first_port = terms.settings.listens_at
        scheduler.producer = Producer(terms, link, host, first_port + config.parallelism.replica)
    if terms.settings.peers:
        scheduler.consumer = Consumer(terms, link, scheduler.cache, scheduler.stats)
