"""Several workers, each in a process of its own. Every step goes to all of them."""

import time
from collections import deque
from typing import Any

import msgspec
import zmq
from msgspec.structs import replace

from tokenmill.core.config import EngineConfig
from tokenmill.core.errors import ConfigError, WorkerLostError
from tokenmill.core.messages import Died, Ready
from tokenmill.core.step import Step, StepResult
from tokenmill.core.timeouts import BEAT_S, FIRST_WORD_S, SILENCE, START, STEP, seconds
from tokenmill.executor.block_parts import BlockParts
from tokenmill.executor.launchers import Launcher, RayActors, Subprocesses
from tokenmill.executor.rank import Beat, Drafts, Finished, Join, Launch, Masks, News, reporter_of


class RanksExecutor:
    """A rank that fails leaves the others inside a collective, so any failure ends the engine, with the rank's name."""

    patience_s: float | None = BEAT_S

    def __init__(self, config: EngineConfig) -> None:
        self._config, self._reporter, ranks = config, reporter_of(config), range(config.parallelism.num_ranks)
        self._silence_s = seconds(SILENCE)
        self._step_s = seconds(STEP)
        self._launcher: Launcher = (
            RayActors(config.parallelism.data > 1) if config.parallelism.uses_ray else Subprocesses()
        )
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.hwm = 0
        self._names = [f"{self._launcher.secret} {rank} orders".encode() for rank in ranks]
        self._senders = {name.replace(b"orders", b"news"): rank for rank, name in enumerate(self._names)}
        self._decoder = msgspec.msgpack.Decoder(News)
        self._inbox: dict[tuple[type, int], deque[Any]] = {
            (kind, n): deque() for kind in (Ready, Drafts, Finished) for n in ranks
        }
        self._busy_in, self._checked_at = [""] * len(ranks), 0.0
        try:
            self._launcher.start(config, self._socket)
            self._deadlines = [time.monotonic() + FIRST_WORD_S] * len(ranks)
            infos = [self._await(Ready, rank, seconds(START)).info for rank in ranks]
        except BaseException:
            self.close()
            raise
        targets = {name: shape for info in infos for name, shape in info.lora_targets.items()}
        self._parts = BlockParts([info.block_layout for info in infos], config.parallelism.tensor)
        self._reads_blocks: deque[bool] = deque()  # for each step in flight
        info = infos[self._reporter]
        capacity = replace(info.capacity, num_host_blocks=config.swap_bytes * len(ranks) // self._parts.whole.num_bytes)
        self.info = replace(info, capacity=capacity, lora_targets=targets, block_layout=self._parts.whole)

    def submit(self, step: Step) -> None:
        self._reads_blocks.append(bool(step.read_blocks))
        if not step.write_blocks:
            self._order(Launch(step), self._names)
        for rank, name in enumerate(self._names if step.write_blocks else ()):
            parts = {block: self._parts.part(data, rank) for block, data in step.write_blocks.items()}
            self._order(Launch(replace(step, write_blocks=parts)), [name])

    def read_drafts(self) -> list[list[int]]:
        return self._await(Drafts, self._reporter, self._step_s).token_ids

    def submit_masks(self, masks: dict[int, bytes]) -> None:
        self._order(Masks(masks), self._names)

    def collect(self) -> StepResult:
        if not self._reads_blocks.popleft():
            return self._await(Finished, self._reporter, self._step_s).result
        results = [self._await(Finished, rank, self._step_s).result for rank in range(len(self._names))]
        blocks = map(self._parts.join, zip(*(result.blocks for result in results), strict=True))
        return replace(results[self._reporter], blocks=list(blocks))

    def reset(self) -> None:
        raise WorkerLostError("A step failed, and several ranks cannot take it back.", "error")

    def check(self) -> None:
        while self._socket.poll(0):
            self._receive()
        if (now := time.monotonic()) - self._checked_at < BEAT_S:
            return
        self._checked_at = now
        self._check_processes()
        for rank in (rank for rank, deadline in enumerate(self._deadlines) if deadline < now):
            raise WorkerLostError(f"Rank {rank} has stopped answering ({SILENCE}={self._silence_s:g}).", "frozen")

    def close(self) -> None:
        self._launcher.close()
        self._context.destroy(linger=0)

    def _order(self, order: Launch | Masks, names: list[bytes]) -> None:
        message = zmq.Frame(msgspec.msgpack.encode(order))
        for name in names:
            self._socket.send_multipart([name, message], copy=False)

    def _await(self, kind: type, rank: int, limit_s: float) -> Any:
        inbox, deadline = self._inbox[kind, rank], time.monotonic() + limit_s
        while not inbox:
            self._socket.poll(int(BEAT_S * 1000))
            self.check()
            if not inbox and time.monotonic() > deadline:
                stuck = [f"Rank {n} is stuck in {place}." for n, place in enumerate(self._busy_in) if place]
                raise WorkerLostError(
                    f"The ranks did not finish in {limit_s:g} s ({START if kind is Ready else STEP}). "
                    + (" ".join(stuck) or "All wait for a GPU or for each other: check the devices and the network."),
                    "hung",
                )
        return inbox.popleft()

    def _receive(self) -> None:
        name, *frames = self._socket.recv_multipart()
        if name in self._names:
            self._socket.send_multipart([name, msgspec.msgpack.encode(Join(self._config, self._launcher.meeting))])
        if (rank := self._senders.get(name)) is None:
            return
        news = self._decoder.decode(frames[0])
        self._deadlines[rank] = time.monotonic() + self._silence_s
        if isinstance(news, Beat):
            self._busy_in[rank] = news.busy_in
        elif not isinstance(news, Died):
            self._inbox[type(news), rank].append(news)
        elif news.bad_config:
            raise ConfigError(news.message)
        else:
            time.sleep(BEAT_S)  # it may only have noticed that another rank is gone
            self._check_processes()
            raise WorkerLostError(f"Rank {rank} failed. {news.message}", news.cause)

    def _check_processes(self) -> None:
        if dead := self._launcher.find_dead():
            raise WorkerLostError(f"Rank {dead[0]} {dead[1]}.", dead[2])
