"""An engine's side of disaggregated prefill: a producer, a consumer, or both."""

from contextlib import ExitStack

from tokenmill.core.config import EngineConfig
from tokenmill.engine.peers.consumer import Consumer
from tokenmill.engine.peers.fetcher import Fetcher
from tokenmill.engine.peers.mooncake import MooncakeLink
from tokenmill.engine.peers.producer import Producer
from tokenmill.engine.peers.staging import Staging, aligned
from tokenmill.engine.peers.terms import NUM_STREAMS, Terms
from tokenmill.engine.scheduler import Scheduler
from tokenmill.executor.base import Executor


def connect(schedulers: list[Scheduler], config: EngineConfig, executor: Executor, cleanup: ExitStack) -> None:
    """Each replica, or each lane, is a peer of its own."""
    settings = config.kv_transfer
    assert settings
    terms = Terms(config, executor.info)
    link = MooncakeLink(settings.mooncake) if settings.mooncake else None
    # Each role has its own span, or two peers that fetch from each other could hold all for the other, and read none.
    round_bytes = NUM_STREAMS * aligned(terms.max_bytes)
    consumer_bytes = round_bytes if settings.peers else 0
    producer_bytes = 2 * round_bytes if settings.listens_at else 0  # so that one stalled consumer holds up no other
    for lane, scheduler in enumerate(schedulers):
        memory = executor.stage(lane, consumer_bytes + producer_bytes)
        registered = link.register(memory, executor) if link else None
        if settings.listens_at:
            host, first_port = settings.listens_at
            address = host, first_port + config.parallelism.replica + lane
            staging = Staging(memory, range(consumer_bytes, len(memory)), registered)
            scheduler.producer = Producer(terms, staging, link, address)
            cleanup.callback(scheduler.producer.close)
        if settings.peers:
            fetcher = Fetcher(terms, Staging(memory, range(consumer_bytes), registered), link)
            scheduler.consumer = Consumer(terms, settings.peers, fetcher, scheduler.cache, scheduler.stats)
