"""Several workers, each in a process of its own. Every step goes to all of them."""

import os
import time
from collections import deque
from typing import Any

import msgspec
import zmq
from msgspec.structs import replace

from tokenmill.core.config import EngineConfig
from tokenmill.core.errors import ConfigError, EngineDeadError
from tokenmill.core.messages import Died, Ready
from tokenmill.core.step import Step, StepResult
from tokenmill.executor.block_parts import BlockParts
from tokenmill.executor.launchers import Launcher, RayActors, Subprocesses
from tokenmill.executor.rank import BEAT_S, Beat, Drafts, Finished, Join, Launch, Masks, News, reporter_of

_START_LIMIT, _STEP_LIMIT = "TOKENMILL_START_TIMEOUT_SECONDS", "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"
_FIRST_WORD_S = 300  # for a process to start, on a busy or distant machine


class RanksExecutor:
    """A rank that fails leaves the others inside a collective, so any failure ends the engine, with the rank's name."""

    patience_s: float | None = BEAT_S

    def __init__(self, config: EngineConfig) -> None:
        self._config, self._reporter, ranks = config, reporter_of(config), range(config.parallelism.num_ranks)
        self._silence_s = _seconds("TOKENMILL_RANK_TIMEOUT_SECONDS", 60)
        self._step_s = _seconds(_STEP_LIMIT, 300)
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
            self._deadlines = [time.monotonic() + _FIRST_WORD_S] * len(ranks)
            infos = [self._await(Ready, rank, _seconds(_START_LIMIT, 3600)).info for rank in ranks]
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
        raise EngineDeadError("A step failed, and several ranks cannot take it back.")

    def check(self) -> None:
        while self._socket.poll(0):
            self._receive()
        if (now := time.monotonic()) - self._checked_at < BEAT_S:
            return
        self._checked_at = now
        if dead := self._launcher.find_dead():
            raise EngineDeadError(f"Rank {dead[0]} {dead[1]}.")
        for rank in (rank for rank, deadline in enumerate(self._deadlines) if deadline < now):
            raise EngineDeadError(
                f"Rank {rank} has stopped answering (TOKENMILL_RANK_TIMEOUT_SECONDS={self._silence_s:g})."
            )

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
                raise EngineDeadError(
                    f"The ranks did not finish in {limit_s:g} s ({_START_LIMIT if kind is Ready else _STEP_LIMIT}). "
                    + (" ".join(stuck) or "All wait for a GPU or for each other: check the devices and the network.")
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
            dead = self._launcher.find_dead()
            raise EngineDeadError(f"Rank {dead[0]} {dead[1]}." if dead else f"Rank {rank} failed. {news.message}")


def _seconds(variable: str, default: float) -> float:
    try:
        return float(os.environ.get(variable) or default)
    except ValueError:
        raise ConfigError(f"{variable} must be a number of seconds.") from None
