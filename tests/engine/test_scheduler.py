"""The engine, scheduler and block pool, against a simulated device that checks every slot it reads."""

import itertools
import logging
import random
from collections import Counter, defaultdict

import msgspec
import pytest
from routers import CacheCopy
from simulation import POISON, SimulatedExecutor, SimulatedLanes, alone

from tokenmill.admission.spans import add_to_digests
from tokenmill.core.config import CacheEvents, Capacity, Drafting, Vision, Watching
from tokenmill.core.images import Image, Span
from tokenmill.core.messages import EMBEDDED, Abort, EditedLogits, Lora, NewRequest, Sampling
from tokenmill.core.step import NO_BLOCK, SNAPSHOT
from tokenmill.engine.cache import kv_cache, snapshots
from tokenmill.engine.cache.keys import group_of, hash_of
from tokenmill.engine.engine import Engine

EVENTS = CacheEvents(endpoint="", replay_endpoint=None, topic="", num_kept=0, max_unsent=0, has_integer_hashes=False)


def make_engine(
    num_blocks=64,
    block_size=4,
    num_rows=8,
    max_step_tokens=32,
    depth=2,
    drafting=None,
    num_slots=2,
    num_stages=1,
    swap=0,
    watching=None,
    **groups,
):
    capacity = Capacity(
        num_blocks=num_blocks, block_size=block_size, num_rows=num_rows, max_step_tokens=max_step_tokens,
        max_steps_in_flight=depth, drafting=drafting, num_lora_slots=num_slots, num_stages=num_stages,
        num_host_blocks=swap, **groups,
    )  # fmt: skip
    device = SimulatedLanes(capacity) if capacity.num_lanes > 1 else SimulatedExecutor(capacity)
    engine = Engine(device, watching=watching)
    for key in (b"a", b"b", b"c"):
        engine.handle(Lora(key, {}, b""))
    return engine, device


def request(index, token_ids, max_tokens, **fields):
    return NewRequest(id=index, token_ids=token_ids, max_tokens=max_tokens, sampling=Sampling(seed=index), **fields)


def random_request(rng, index, capacity, is_poisoned):
    size = capacity.block_size
    room = max(length for length in range(60) if capacity.count_blocks(length) <= capacity.num_blocks)
    token_ids = rng.choices([0, 1, EMBEDDED], [12, 1, rng.choice([0, 0, 12])], k=rng.randint(1, room - 1))
    if is_poisoned:
        token_ids[rng.randrange(len(token_ids))] = POISON
    embeds = [bytes([rng.random() < 0.1] * (token == EMBEDDED)) for token in token_ids]
    return NewRequest(
        id=index,
        token_ids=token_ids,
        max_tokens=rng.randint(1, room - len(token_ids)),
        sampling=Sampling(seed=rng.randrange(2), num_prompt_logprobs=rng.choice([None, None, None, 0])),
        stop_token_ids=rng.choice([[], [], [1]]),
        embeds=memoryview(b"".join(embeds)),
        block_digests=[b"".join(embeds[first : first + size]) for first in range(0, len(embeds), size)],
        priority=rng.choice([0, 0, 0, -1, 1]),
        lora_key=rng.choice([b"", b"", b"", b"a", b"b", b"c"]),
        exports_logits=rng.random() < 0.15,
        shares_prompt=index % 7 > 0,
        queues_as=rng.choice([None] * 7 + [index // 2]),
    )


def with_images(rng, spec, images, block_size):
    spans, start = [], rng.randint(0, 3)
    while (end := start + (image := rng.choice(images)).num_tokens) < len(spec.token_ids) and rng.random() < 0.7:
        spans.append(Span(start, end, image.digest, 0, 0))
        start = end + rng.randint(0, 3)
    digests = add_to_digests(spec.block_digests, spans, len(spec.token_ids), block_size)
    return msgspec.structs.replace(spec, spans=spans, block_digests=digests)


def assert_blocks_are_accounted_for(scheduler):
    pool, running = scheduler.cache.pool, scheduler.running
    held = [block for each in running for table in each.blocks for block in table if block != NO_BLOCK]
    if scheduler.cache.snapshots:
        held += [each.block for each in scheduler.cache.snapshots._saved]
        assert scheduler.cache.snapshots._schedules.keys() == set(running)
    assert pool._num_users == Counter(held)
    assert pool.num_free == pool.num_blocks - pool.count(set(held))
    places = [*pool._num_users, *pool._empty, *pool._evictable, *range(pool._num_touched, pool.num_blocks)]
    assert sorted(itertools.chain(places, *pool._followers.values())) == list(range(pool.num_blocks))
    assert len({each.row for each in running} | set(scheduler._free_rows)) == scheduler.capacity.num_rows
    assert len({each.row for each in running}) == len(running)


def assert_events_describe_the_cache(engine, report, copy):
    for event in report.notes.cache_events if report.notes else ():
        copy.apply(msgspec.to_builtins(event, builtin_types=[bytes]))
    keys = engine.lanes.schedulers[0].cache.pool._block_by_key
    assert copy.blocks.keys() == {(group_of(key), hash_of(key)) for key in keys if group_of(key) != SNAPSHOT}


def simulate(seed, has_windows, has_state):
    rng = random.Random(seed)
    sizes = [rng.randint(*span) for span in ((2, 12), (1, 4), (1, 6), (1, 16), (1, 3))]
    windows = (rng.choice([None, None, 3]), *rng.sample(range(1, 9), rng.randint(0, 2))) if has_windows else (None,)
    snapshot_blocks = rng.randint(1, 4) * has_state
    sizes[0] = sizes[0] * len(windows) + snapshot_blocks * rng.randint(0, 3)
    drafting = Drafting(
        max_drafts=rng.randint(1, 4), max_draws=min(sizes[2] + rng.randint(0, 12), sizes[3]),
        max_length=sizes[0] * sizes[1], upkeep=rng.choice([0, 0.1]), adapts=False,
    )  # fmt: skip
    watching = Watching(cache_events=EVENTS, residency_share=0.5) if seed % 5 == 0 else None
    num_lanes = 3 if seed % 10 in (3, 6) else 1
    copy = CacheCopy()
    vision = Vision(max_tokens=6 + seed % 7, keeps_spans_whole=seed % 4 < 2) if seed % 3 == 0 else None
    engine, device = make_engine(
        *sizes, drafting if seed % 2 else None, rng.randint(1, 2), rng.choice([1, sizes[4]]), rng.choice([0, 3, 50]),
        watching, windows=windows, num_snapshot_blocks=snapshot_blocks, vision=vision, num_lanes=num_lanes,
        full_step_tokens=seed % 7 // 2,
    )  # fmt: skip
    device.fails_late, has_faults = rng.random() < 0.5, rng.random() < 0.3 and num_lanes == 1
    specs = [random_request(rng, n, device.capacity, has_faults and rng.random() < 0.1) for n in range(25)]
    if vision:
        longest = min(6, sizes[3]) if vision.keeps_spans_whole else 6
        images = [Image(bytes([n]), {}, rng.randint(1, longest), cost=rng.randint(0, 9)) for n in range(5)]
        specs = [with_images(rng, spec, images, sizes[1]) for spec in specs]
        for image in images:
            engine.handle(image)
    arrivals, aborted, edits = list(reversed(specs)), set(), []
    tokens, scores, ends = defaultdict(list), {}, {}
    for _ in range(50_000):
        while arrivals and rng.random() < 0.3:
            engine.handle(arrivals.pop())
        if rng.random() < 0.02 and len(arrivals) < len(specs):
            aborted.add(victim := rng.randrange(len(specs) - len(arrivals)))
            engine.handle(Abort([victim]))
        if rng.random() < 0.01:
            engine.lanes.forget_prefixes()
        if edits and rng.random() < 0.6:
            engine.handle(edits.pop(rng.randrange(len(edits))))
        if engine.is_idle:  # as in the real loop, only a command wakes it
            if not arrivals and not edits:
                break
            continue
        report = engine.step()
        for scheduler in engine.lanes.schedulers:
            assert_blocks_are_accounted_for(scheduler)
        if watching:
            assert_events_describe_the_cache(engine, report, copy)
        for update in report.updates:
            assert update.id not in ends and update.id not in aborted
            tokens[update.id] += update.token_ids
            if update.logits:
                edits.append(EditedLogits(update.id, b"%d" % (int(update.logits) + 1)))
            if update.prefilled:
                scores[update.id] = [each.logprobs[0] for each in update.prefilled.scores]
            if update.finish_reason:
                ends[update.id] = update.finish_reason

    assert ends.keys() | aborted == set(range(len(specs))), "a request starved"
    assert (report.stats.num_running, report.stats.num_waiting, report.stats.cache_usage) == (0, 0, 0)
    for spec in (specs[index] for index in ends):
        assert (ends[spec.id] == "error") == (POISON in spec.token_ids)
        if ends[spec.id] != "error":
            expected_tokens, expected_scores = alone(spec)
            assert tokens[spec.id] == expected_tokens
            assert scores[spec.id] == (expected_scores if spec.sampling.num_prompt_logprobs == 0 else [])
    failed = list(ends.values()).count("error")
    stats, accepted = report.stats, sum(report.stats.num_accepted_at)
    drafts = {"accepted": accepted, "rejected": stats.num_draft_tokens - accepted, "restored": device.num_restored}
    drafts["idle lanes"] = device.num_idle if num_lanes > 1 else 0
    return Counter(preempted=stats.num_preemptions, cached=stats.num_cached_tokens, failed=failed, **drafts)


@pytest.mark.parametrize("first_seed", range(0, 300, 100))
@pytest.mark.parametrize("has_windows", [False, True])
@pytest.mark.parametrize("has_state", [False, True])
def test_every_request_ends_with_the_tokens_it_would_get_alone(first_seed, has_windows, has_state, caplog, monkeypatch):
    caplog.set_level(logging.CRITICAL, "tokenmill")
    for name, tokens in {"_MARGIN": 2, "_PROMPT_INTERVAL": 6, "_REPLY_INTERVAL": 5}.items():
        monkeypatch.setattr(snapshots, name, tokens)
    monkeypatch.setattr(kv_cache, "_MAX_AWAITED_BLOCKS", 1)
    seen = sum((simulate(seed, has_windows, has_state) for seed in range(first_seed, first_seed + 100)), Counter())
    assert seen.keys() == {"preempted", "cached", "failed", "accepted", "rejected", "restored", "idle lanes"}


def finishing_order(engine):
    order = []
    while not engine.is_idle:
        order += [update.id for update in engine.step().updates if update.finish_reason]
    return order


def test_a_request_without_a_slot_for_its_adapter_counts_as_deferred():
    engine, _ = make_engine(num_rows=2, num_slots=1)
    for index, key in enumerate([b"a", b"b", b"", b""]):
        engine.handle(request(index, [0, 1], max_tokens=5, lora_key=key))
    stats = engine.step().stats
    assert (stats.num_running, stats.num_waiting, stats.num_deferred) == (2, 2, 1)


def test_requests_that_arrive_together_compute_their_prefix_once():
    engine, device = make_engine()
    for index in range(6):
        engine.handle(request(index, [0, 1] * 40 + [index + 10], max_tokens=1))
    assert len(finishing_order(engine)) == 6
    assert device.num_computed == 80 + 6


def run_alone(engine, index, token_ids, max_tokens):
    """Return a request's output, and how many of its tokens were cached."""
    engine.handle(request(index, token_ids, max_tokens))
    updates = []
    while not engine.is_idle:
        updates += engine.step().updates
    return [token for update in updates for token in update.token_ids], updates[0].prefilled.num_cached_tokens


def test_an_agents_history_stays_cached_while_others_take_most_of_the_pool():
    engine, _ = make_engine(num_blocks=400, num_snapshot_blocks=4)
    history, last_prompt = [0, 1] * 50, []
    for turn in range(1, 6):
        reply, num_cached = run_alone(engine, turn, history, max_tokens=10)
        assert num_cached > len(last_prompt) - 12
        last_prompt, history = history, history + reply + [1] * 20
        run_alone(engine, 100 + turn, [10 + turn] * 1000, max_tokens=1)


def test_a_prompts_snapshot_outlasts_a_long_reply_on_a_busy_engine():
    engine, _ = make_engine(num_blocks=1000, num_snapshot_blocks=4)
    history = [0, 1] * 50
    engine.handle(request(0, history, max_tokens=1200))
    for index in range(1, 1200):
        if index % 10 == 0 and index < 1150:
            engine.handle(request(index, [index + 10] * 40, max_tokens=1))
        engine.step()
    finishing_order(engine)
    assert run_alone(engine, 2000, history[:-3] + [9] * 20, max_tokens=1)[1] == 92


def test_a_salt_keeps_prefixes_apart():
    engine, device = make_engine()
    for index, salt in enumerate([b"a", b"b", b"a"]):
        engine.handle(request(index, [0] * 41, max_tokens=1, cache_salt=salt))
    finishing_order(engine)
    assert device.num_computed == 41 + 41 + 1


@pytest.mark.parametrize("num_steps", range(1, 9))
@pytest.mark.parametrize("swap", [0, 50])
def test_a_request_that_runs_through_a_reset_leaves_nothing_in_the_cache(num_steps, swap):
    engine, device = make_engine(max_step_tokens=8, depth=1, swap=swap)
    engine.handle(request(0, [0, 1] * 20, max_tokens=12))
    for _ in range(num_steps):
        engine.step()
    engine.lanes.forget_prefixes()
    finishing_order(engine)
    for index, num_computed in [(1, 40), (2, 4)]:  # the second shows that caching goes on
        device.num_computed = 0
        engine.handle(request(index, [0, 1] * 20, max_tokens=1))
        finishing_order(engine)
        assert device.num_computed == num_computed
    assert len(engine.lanes.schedulers[0].cache.pool._block_by_key) == 10


def test_an_urgent_request_takes_the_place_of_a_running_one():
    engine, _ = make_engine(num_rows=1)
    engine.handle(request(0, [0], max_tokens=20))
    engine.step()
    for index, priority in enumerate([0, 5, -1], start=1):
        engine.handle(request(index, [1], max_tokens=20, priority=priority))
    assert finishing_order(engine) == [3, 0, 1, 2]


@pytest.mark.parametrize(
    ("num_streams", "lengths", "first_steps"),
    [
        (0, [200], [200]),
        (16, [200], [64, 64, 64, 64, 24]),
        (4, [200], [204]),
        (16, [100, 100, 100], [192, 128, 28]),
        (16, [2048], [64, 128, 128]),
    ],
)
def test_prompts_are_cut_finer_the_more_streams_wait_for_them(num_streams, lengths, first_steps, monkeypatch):
    engine, device = make_engine(num_blocks=999, num_rows=20, max_step_tokens=512, depth=1, full_step_tokens=64)
    for index in range(num_streams):
        engine.handle(request(index, [0], max_tokens=20))
    engine.step()
    steps, submit = [], device.submit
    monkeypatch.setattr(device, "submit", lambda step: (steps.append(sum(step.counts)), submit(step)))
    for index, length in enumerate(lengths):
        engine.handle(request(num_streams + index, [10 + index] * length, max_tokens=1))
    for _ in first_steps:
        assert set(range(num_streams)) <= {update.id for update in engine.step().updates}
    assert steps == first_steps


@pytest.mark.parametrize(("keeps_spans_whole", "chunks"), [(False, [48, 48, 48, 48, 8]), (True, [48, 92, 48, 12])])
def test_a_prompt_with_an_image_is_paced_too(keeps_spans_whole, chunks, monkeypatch):
    vision = Vision(max_tokens=256, keeps_spans_whole=keeps_spans_whole)
    engine, device = make_engine(999, num_rows=20, max_step_tokens=512, depth=1, full_step_tokens=64, vision=vision)
    for index in range(16):
        engine.handle(request(index, [0], max_tokens=20))
    engine.step()
    steps, submit = [], device.submit
    monkeypatch.setattr(device, "submit", lambda step: (steps.append(sum(step.counts) - 16), submit(step)))
    engine.handle(Image(b"cat", {}, 80, cost=10))
    engine.handle(request(16, [10] * 200, max_tokens=1, spans=[Span(60, 140, b"cat", 0, 0)]))
    for _ in chunks:
        engine.step()
    assert steps == chunks


def test_an_encoders_prompts_stay_whole_while_earlier_ones_are_in_flight(monkeypatch):
    engine, device = make_engine(
        num_blocks=999, num_rows=20, max_step_tokens=256, full_step_tokens=64, splits_prompts=False
    )
    counts, submit = [], device.submit
    monkeypatch.setattr(device, "submit", lambda step: (counts.extend(step.counts), submit(step)))
    lengths = [8] * 16 + [200]  # the last does not fit the first step
    for index, length in enumerate(lengths):
        engine.handle(request(index, [10 + index] * length, max_tokens=1))
    assert len(finishing_order(engine)) == len(lengths)
    assert counts == lengths


def test_a_stream_of_small_requests_does_not_starve_a_large_one():
    engine, _ = make_engine(num_blocks=8)
    finished = []
    for index in range(40):
        engine.handle(request(index, [1] * 30, 2) if index == 3 else request(index, [0], 6))
        finished += [update.id for update in engine.step().updates if update.finish_reason]
    assert finished[:4] == [0, 1, 2, 3]


def test_requests_for_one_adapter_run_together_but_cannot_keep_its_slot():
    engine, device = make_engine(num_slots=1)
    for index in range(6):
        engine.handle(request(index, [0], 5, lora_key=[b"a", b"b"][index % 2]))
    finished = []
    for index in range(6, 30):
        finished += [update.id for update in engine.step().updates if update.finish_reason]
        engine.handle(request(index, [0], 5, lora_key=b"a"))
    assert finished[:6] == [0, 2, 4, 1, 3, 5]
    assert device.num_lora_loads == 3


def test_priorities_and_aborts_count_while_waiting_for_a_slot():
    engine, _ = make_engine(num_slots=1)
    engine.handle(request(0, [0], 40, lora_key=b"a"))
    engine.handle(request(1, [0], 2, lora_key=b"b"))
    engine.step()
    engine.handle(Abort([1]))
    engine.handle(request(2, [0], 2, lora_key=b"a"))
    assert [update.id for _ in range(6) for update in engine.step().updates if update.finish_reason] == [2]
    engine.handle(request(3, [0], 2, lora_key=b"c", priority=-1))
    assert finishing_order(engine) == [3, 0]


def test_a_later_round_of_a_search_keeps_its_place_in_the_queue():
    engine, _ = make_engine(num_rows=1)
    for index in (1, 2, 3):
        engine.handle(request(index, [0], 1, queues_as=0 if index == 3 else None))
    assert finishing_order(engine) == [3, 1, 2]


def test_the_least_recently_used_adapter_leaves():
    engine, device = make_engine(num_slots=2)
    for index, key in enumerate([b"a", b"b", b"a", b"c", b"a"]):
        engine.handle(request(index, [0], 1, lora_key=key))
        finishing_order(engine)
    assert ({lora.key for lora in device.loras.values()}, device.num_lora_loads) == ({b"a", b"c"}, 3)


def test_a_pipeline_gets_a_step_for_each_stage():
    engine, device = make_engine(depth=3, num_stages=3)
    for index in range(6):
        engine.handle(request(index, [0], max_tokens=9))
    engine.step()
    assert [len(engine.step().updates) for _ in range(6)] == [2] * 6
    assert len(device.results) == 2


def test_the_next_step_is_launched_before_the_last_one_is_read():
    engine, device = make_engine(depth=2)
    engine.handle(request(0, [0, 1], max_tokens=9))
    assert [len(update.token_ids) for update in engine.step().updates] == [1]
    assert len(device.results) == 1
