"""An engine's side of disaggregated prefill: a producer, a consumer, or both."""

from contextlib import ExitStack

from tokenmill.core.config import EngineConfig
from tokenmill.engine.peers.consumer import Consumer
from tokenmill.engine.peers.mooncake import MooncakeLink
from tokenmill.engine.peers.producer import Producer
from tokenmill.engine.peers.wire import NUM_STREAMS, Terms
from tokenmill.engine.scheduler import Scheduler
from tokenmill.executor.base import Executor


def connect(schedulers: list[Scheduler], config: EngineConfig, executor: Executor, cleanup: ExitStack) -> None:
    """Each replica, or each lane, is a peer of its own."""
    terms = Terms(config, executor)
    buffers = [terms.new_buffer(terms.piece_bytes) for _ in range(NUM_STREAMS)]  # pinning later would hold up a step
    del buffers
    link = MooncakeLink(terms) if terms.settings.mooncake else None
    for index, scheduler in enumerate(schedulers, start=config.parallelism.replica):
        if terms.settings.listens_at:
            host, first_port = terms.settings.listens_at
            scheduler.producer = Producer(terms, link, host, first_port + index)
            cleanup.callback(scheduler.producer.close)
        if terms.settings.peers:
            scheduler.consumer = Consumer(terms, link, scheduler.cache, scheduler.stats)
