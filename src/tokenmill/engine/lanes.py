"""An engine's schedulers, one for each lane of data-parallel attention. Most engines have one."""

from tokenmill.core.config import Capacity, Watching
from tokenmill.core.messages import NewRequest, Stats
from tokenmill.core.notes import Notes
from tokenmill.core.placement import Placement
from tokenmill.core.step import Joint, Step
from tokenmill.engine.plan import Plan
from tokenmill.engine.request import Request
from tokenmill.engine.scheduler import Scheduler


class Lanes:
    def __init__(self, capacity: Capacity, stats: Stats, watching: Watching) -> None:
        self._capacity = capacity
        self._stats = stats
        self.notes = Notes()
        self.schedulers = [Scheduler(capacity, stats, watching, self.notes) for _ in range(capacity.num_lanes)]
        self._placement = Placement()
        self._loads = dict.fromkeys(range(capacity.num_lanes), 0)  # the open requests of each

    def of(self, request: Request) -> Scheduler:
        return self.schedulers[request.lane]

    def enter(self, spec: NewRequest) -> int:
        """Return the lane in which a new request stays until it leaves."""
        lane = self._placement.choose(spec, self._capacity.block_size, self._loads) if len(self._loads) > 1 else 0
        self._loads[lane] += 1
        return lane

    def leave(self, request: Request) -> None:
        self._loads[request.lane] -= 1
        self.of(request).finish(request)

    def plan(self) -> list[Plan]:
        """Return a plan for every lane, or none if no lane has work. The busiest lane says how many drafts all make."""
        plans: dict[int, Plan] = {}
        num_drafts = None
        for lane in sorted(self._loads, key=lambda lane: -len(self.schedulers[lane].running)):
            plan = plans[lane] = self.schedulers[lane].plan(num_drafts)
            plan.step.lane = lane
            if plan.requests and num_drafts is None:
                num_drafts = plan.step.num_drafts
        if all(plan.is_empty() for plan in plans.values()):
            return []
        if len(plans) > 1 and num_drafts is not None:
            _join([plan.step for plan in plans.values()], num_drafts)
        return [plans[lane] for lane in self._loads]

    @property
    def talks_to_peers(self) -> bool:
        return any(each.producer or (each.consumer and each.consumer.fetches) for each in self.schedulers)

    def restart_all(self) -> None:
        for scheduler in self.schedulers:
            scheduler.restart_all()

    def forget_prefixes(self) -> None:
        for scheduler in self.schedulers:
            scheduler.forget_prefixes()

    def update_gauges(self) -> None:
        stats = self._stats
        stats.num_running = sum(len(each.running) for each in self.schedulers)
        stats.num_waiting = sum(self._loads.values()) - stats.num_running
        num_free = sum(each.cache.pool.num_free for each in self.schedulers)
        stats.cache_usage = 1 - num_free / (self._capacity.num_blocks * len(self.schedulers))
        stats.num_deferred = sum(each.waiting.num_set_aside for each in self.schedulers)
        if by_lane := [each.consumer.count_by_stage() for each in self.schedulers if each.consumer]:
            before, during, after = map(sum, zip(*by_lane, strict=True))
            stats.num_fetching = before, during, after
            stats.num_deferred += before + during


def _join(steps: list[Step], num_drafts: int) -> None:
    long_items = [[item for item, count in enumerate(step.counts) if count > 1] for step in steps]
    joint = Joint(
        num_tokens=max(sum(step.counts) for step in steps),
        num_draws=max(step.num_draws for step in steps),
        num_drafting=max(len(step.drafting) for step in steps),
        decodes_only=not any(long_items),
        has_loras=any(step.lora_slots for step in steps),
        long_items=[
            ([step.counts[item] for item in items], [step.starts[item] for item in items])
            for step, items in zip(steps, long_items, strict=True)
        ],
    )
    drafter_rests = all(step.drafter_rests for step in steps if step.rows)
    for step in steps:
        step.joint = joint
        step.num_drafts = num_drafts
        step.drafter_rests = drafter_rests
