"""What passes between the stages of a pipeline, outside the graphs."""

from torch import Tensor

from tokenmill.core.step import Step
from tokenmill.models.sharding import Shard
from tokenmill.worker.rows import Rows


class Pipeline:
    def __init__(self, shard: Shard, rows: Rows, streams: list[Tensor]) -> None:  # each [max_step_tokens, width]
        self._shard = shard
        self._stages = shard.stages
        self._rows = rows
        self._streams = streams

    def pass_drafts(self, step: Step) -> None:
        """The last stage proposes them, and the first embeds them."""
        if step.drafting and self._shard.is_first != self._shard.is_last:
            token_ids = self._rows.tables.token_ids
            places = self._rows.draft_places(step)
            if self._shard.is_last:
                self._stages.send(token_ids[places], 0)
            else:
                token_ids[places] = self._stages.receive(token_ids[places], self._stages.size - 1)

    def receive(self, num_tokens: int) -> None:
        if num_tokens and not self._shard.is_first:
            for stream in self._streams:
                self._stages.receive(stream[:num_tokens], self._stages.rank - 1)

    def send(self, num_tokens: int) -> None:
        if num_tokens and not self._shard.is_last:
            for stream in self._streams:
                self._stages.send(stream[:num_tokens], self._stages.rank + 1)

    def rehearse(self) -> None:
        """NCCL takes memory for each link on its first use."""
        self.pass_drafts(Step(rows=[0], drafting=[0], num_drafts=1))
        self.receive(1)
        self.send(1)
