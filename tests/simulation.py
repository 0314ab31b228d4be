"""A device without a model. Each cache slot, and each row's state, holds a digest of the prefix that it came from."""

import random
import zlib
from collections import deque

from tokenmill.core.config import EngineInfo
from tokenmill.core.messages import EMBEDDED, Scores
from tokenmill.core.step import DISCARDED, EXPORT, SAMPLE, SNAPSHOT, StepResult

POISON = 7  # a token that makes the step fail


def digest(previous, token, embed):
    return zlib.crc32(f"{previous} {token} {embed}".encode())


def next_token(state, seed):
    return digest(state, seed, "draw") >> 8 & 1  # two tokens make shared prefixes common


def inputs_of(prompt):
    """Return each token of a request or a row, with its embedding, or with its image and its row of features."""
    embeds = iter(prompt.embeds or b"")
    inputs = [(token, next(embeds) if token == EMBEDDED else None) for token in prompt.token_ids]
    for span in prompt.spans:
        for position in range(span.start, span.end):
            inputs[position] = inputs[position][0], (span.digest, span.end - position)
    return inputs


def alone(spec):
    """Return the tokens and prompt scores that a request gets with no cache, no chunks and no company."""
    states = [zlib.crc32(spec.lora_key)]
    for token, embed in inputs_of(spec):
        states.append(digest(states[-1], token, embed))
    tokens, state = [], states[-1]
    while len(tokens) < spec.max_tokens and not (tokens and tokens[-1] in spec.stop_token_ids):
        tokens.append(next_token(state + spec.exports_logits, spec.sampling.seed))
        state = digest(state, tokens[-1], None)
    return tokens, states[1:-1]


class SimulatedLanes:
    """A device for each lane. Every round must bring a step for each, and all must agree on its shape."""

    patience_s = None

    def __init__(self, capacity):
        self.devices = [SimulatedExecutor(capacity) for _ in range(capacity.num_lanes)]
        self.info, self.capacity, self.round, self.in_flight = self.devices[0].info, capacity, [], deque()
        self.num_idle = 0

    @property
    def num_restored(self):
        return sum(device.num_restored for device in self.devices)

    def submit(self, step):
        self.round.append(step)
        self.in_flight.append(step.lane)
        self.devices[step.lane].submit(step)
        if len(self.round) == len(self.devices):
            steps, self.round = self.round, []
            assert [each.lane for each in steps] == list(range(len(steps)))
            assert all(each.joint == step.joint for each in steps)
            assert bool(step.joint) == any(each.rows for each in steps)
            if step.joint:
                assert len({(each.num_drafts, each.drafter_rests) for each in steps}) == 1
                assert step.joint.num_tokens == max(sum(each.counts) for each in steps)
                self.num_idle += not all(each.rows for each in steps)

    def collect(self):
        return self.devices[self.in_flight.popleft()].collect()

    def check(self):
        pass


class SimulatedExecutor:
    patience_s = None

    def __init__(self, capacity):
        self.info = EngineInfo(
            device_name="none", dtype="float32", vocab_size=2, hidden_size=1, max_model_len=0, eos_token_ids=[],
            capacity=capacity,
        )  # fmt: skip
        self.capacity, self.cache, self.rows, self.results = capacity, {}, {}, deque()
        self.num_computed = self.num_restored = self.num_resumed = self.num_saved = 0
        self.states = {}  # by row
        self.pages, self.moves, self.finished_move = {}, deque(), 0
        self.fails_late = False
        self.loras, self.num_lora_loads = {}, 0
        self.features = {}  # the number of tokens, by digest
        self._luck = random.Random(0)

    def submit(self, step):
        assert len(self.results) < self.capacity.max_steps_in_flight
        try:
            self.results.append(self._run(step))
        except ZeroDivisionError as error:
            if not self.fails_late:
                raise
            self.results.append(error)
        except Exception as error:  # the engine would recover from an Exception, and hide the fault
            raise SystemExit(f"the step was invalid: {error!r}") from error

    def collect(self):
        if isinstance(result := self.results.popleft(), Exception):
            raise result
        return result

    def check(self):
        pass

    def reset(self):
        self.cache, self.rows, self.loras, self.features, self.results = {}, {}, {}, {}, deque()
        self.moves.clear()

    def _run(self, step):
        if any(isinstance(result, Exception) for result in self.results):
            raise ZeroDivisionError("an earlier step failed")
        assert step.rows or step.moves or self.capacity.num_lanes > 1
        assert sum(step.counts) <= self.capacity.max_step_tokens
        assert len(set(step.rows)) == len(step.rows)
        assert not step.drafting or step.first_draws()[-1] <= self.capacity.drafting.max_draws
        assert all(0 <= slot < self.capacity.num_lora_slots for slot in step.new_loras)
        self.loras |= step.new_loras
        self.num_lora_loads += len(step.new_loras)
        if step.new_images:
            self.features |= {image.digest: image.num_tokens for image in step.new_images}
            self.features = {key: self.features[key] for key in step.held_images}
            assert sum(self.features.values()) <= self.capacity.vision.max_tokens
        for start in step.new_rows:
            assert 0 <= start.row < self.capacity.num_rows
            inputs = inputs_of(start)
            self.rows[start.row] = [inputs, list(map(list, start.blocks)), start.num_computed, start.sampling.seed]
        for row, group, index, block in step.new_blocks:
            assert index == len(self.rows[row][1][group])
            self.rows[row][1][group].append(block)

        for row, position, token in step.first_tokens:
            assert (self.rows[row][2], self.rows[row][0][position][0]) == (position, token)
        assert len(step.first_tokens) == len(step.rows) * (self.capacity.num_stages > 1)

        self.moves += step.moves
        while self.moves and (self.moves[0].id <= step.awaited_move or self._luck.random() < 0.3):
            self._move(self.moves.popleft())
        for start in step.new_rows:
            assert len(start.snapshot) == self.capacity.num_snapshot_blocks * (start.num_computed > 0)
            self.states[start.row] = self._read(SNAPSHOT, start.snapshot) if start.snapshot else None
            self.num_resumed += bool(start.snapshot)
        result, written, seen = StepResult([], finished_move=self.finished_move), set(), set()
        for item, (row, count, action) in enumerate(zip(step.rows, step.counts, step.actions, strict=True)):
            inputs, blocks, length, seed = self.rows[row]
            assert length <= step.starts[item] if self.capacity.drafting else length == step.starts[item]
            num_drafts = step.num_drafts * (item in step.drafting)
            inputs += [(self._luck.randrange(2), None) for _ in range(num_drafts)]
            assert length + count < self.capacity.drafting.max_length if num_drafts else True
            key = self.loras[step.lora_slots[item]].key if item in step.lora_slots else b""
            size, states = self.capacity.block_size, [zlib.crc32(key)]
            for position in range(length + count):
                states.append(digest(states[-1], *inputs[position]))
                if position >= length and inputs[position][0] == POISON:
                    raise ZeroDivisionError("poisoned")
                if position >= length and isinstance(inputs[position][1], tuple):
                    image, num_left = inputs[position][1]
                    assert image in self.features
                    assert position + num_left <= length + count or not self.capacity.vision.keeps_spans_whole
                for group, window in enumerate(self.capacity.windows):
                    if window and position <= length - window:
                        continue
                    slot = blocks[group][position // size], position % size
                    assert 0 <= slot[0] < self.capacity.num_blocks
                    if position >= length:
                        assert slot not in written and slot not in seen, "the items of a step run side by side"
                        written.add(slot)
                        self.cache[slot] = group, states[-1]
                    assert self.cache[slot] == (group, states[-1]), "the slot holds another prefix"
                    seen.add(slot)
            if self.capacity.num_snapshot_blocks:
                assert not length or self.states[row][0] == states[length], "the state is of another prefix"
                assert action != EXPORT or count == 1
            self.num_computed += count
            end = length + count - num_drafts
            drawn = [next_token(int(step.edited_logits.get(item, states[end])), seed)]
            while end < length + count and inputs[end][0] == drawn[-1]:
                end += 1
                drawn.append(next_token(states[end], seed))
            self.rows[row][2] = end - (action == EXPORT)
            self.states[row] = [states[self.rows[row][2]]] * size
            result.token_ids += drawn + [DISCARDED] * (length + count - end)
            if action == SAMPLE:
                inputs[end:] = [(drawn[-1], None)]
            elif action == EXPORT:
                result.logits[item] = b"%d" % states[-1]
            if item in step.scored_positions:
                begin, end = step.scored_positions[item]
                assert length <= begin < end <= length + count
                result.prompt_scores[item] = [Scores([], [states[place + 1]], []) for place in range(begin, end)]
        for row, length, blocks in step.saves:
            assert length == self.rows[row][2] and step.rows.index(row) not in step.drafting
            assert len(blocks) == self.capacity.num_snapshot_blocks
            self._write(SNAPSHOT, blocks, self.states[row])
            self.num_saved += 1
        return result

    def _move(self, move):
        """Moves run late, so that a step which does not await one finds, or leaves, the wrong contents."""
        for block, page in zip(move.blocks, move.pages, strict=True):
            assert 0 <= page < self.capacity.num_host_blocks
            slots = [(block, offset) for offset in range(self.capacity.block_size)]
            if move.direction == "to_host":
                self.pages[page] = [self.cache[slot] for slot in slots]
            else:
                self.cache |= dict(zip(slots, self.pages[page], strict=True))
                self.num_restored += 1
        self.finished_move = move.id

    def _read(self, group, blocks):
        """All blocks of a snapshot hold the same digests, each under its own place in the snapshot."""
        contents = [[self.cache[block, offset] for offset in range(self.capacity.block_size)] for block in blocks]
        digests = [state for _, state in contents[0]]
        assert contents == [[(group - index, state) for state in digests] for index in range(len(blocks))]
        return digests

    def _write(self, group, blocks, digests):
        for index, block in enumerate(blocks):
            self.cache |= {(block, offset): (group - index, state) for offset, state in enumerate(digests)}
