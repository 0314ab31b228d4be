"""Decides when images are encoded, and whose features the workers keep."""

from collections import OrderedDict

from tokenmill.core.config import Vision
from tokenmill.core.images import spans_within
from tokenmill.engine.plan import Plan
from tokenmill.engine.request import Request


class ImagePlanner:
    """An image is encoded in the first step that needs its features, so one that is wholly cached never is.

    Steps run in order, so features need only outlast the step being planned. Those used longest ago make room.
    """

    def __init__(self, vision: Vision) -> None:
        self._vision = vision
        self._held: OrderedDict[bytes, int] = OrderedDict()  # the number of tokens, by digest

    def with_rest_of_span(self, request: Request, num_tokens: int) -> int:
        """Return this many next tokens, or more if they end within a span that must run in one piece."""
        end = request.num_scheduled + num_tokens
        spans = spans_within(request.spec.spans, end - 1, end) if self._vision.keeps_spans_whole else ()
        return spans[0].end - request.num_scheduled if spans else num_tokens

    def cut(self, request: Request, num_tokens: int, plan: Plan) -> int:
        """Return how many of these next tokens the step may compute. Alone in a step, a request always gets on."""
        start = request.num_scheduled
        end = start + num_tokens
        needed = dict(plan.needed_images)
        budget = plan.budget
        encodes_any = bool(plan.step.new_images)
        for span in spans_within(request.spec.spans, start, end):
            image = request.images[span.digest]
            num_before = max(span.start - start, 0)
            if image.digest not in needed and image.digest not in self._held:
                budget -= image.cost
                if encodes_any and span.end - start > budget:
                    return num_before
                encodes_any = True
            needed[image.digest] = image.num_tokens
            if sum(needed.values()) > self._vision.max_tokens:
                return num_before
            if self._vision.keeps_spans_whole and span.end > end:
                is_alone = not plan.requests and not num_before  # then it runs, however small steps have become
                return span.end - start if is_alone else num_before
        return num_tokens

    def provide(self, request: Request, start: int, end: int, plan: Plan) -> None:
        """Have the step encode what these tokens need."""
        for span in spans_within(request.spec.spans, start, end):
            image = request.images[span.digest]
            plan.needed_images[image.digest] = image.num_tokens
            if image.digest in self._held:
                self._held.move_to_end(image.digest)
                continue
            self._held[image.digest] = image.num_tokens
            while sum(self._held.values()) > self._vision.max_tokens:
                self._held.popitem(last=False)
            plan.step.new_images.append(image)
            plan.step.held_images = list(self._held)
            plan.spend(image.cost)

    def forget_all(self) -> None:
        self._held.clear()
