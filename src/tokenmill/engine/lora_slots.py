"""The device's places for LoRA adapters."""

from collections import Counter, OrderedDict

from tokenmill.core.messages import Lora
from tokenmill.core.step import Step


class LoraSlots:
    """An adapter keeps its slot while a running request uses it, and after that until the slot is needed."""

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._num_users: Counter[bytes] = Counter()

    def can_take(self, lora: Lora) -> bool:
        return lora.key in self._num_users or len(self._num_users) < self._num_slots

    def take(self, lora: Lora, step: Step) -> int:
        """Return the adapter's slot. If it had none, `step` brings it there."""
        if lora.key not in self._slots:
            slot = len(self._slots)
            if slot == self._num_slots:
                oldest_unused = next(key for key in self._slots if key not in self._num_users)
                slot = self._slots.pop(oldest_unused)
            self._slots[lora.key] = slot
            step.new_loras[slot] = lora
        self._num_users[lora.key] += 1
        return self._slots[lora.key]

    def release(self, lora: Lora) -> bool:
        """Return whether its slot may now go to another."""
        self._slots.move_to_end(lora.key)
        self._num_users -= Counter([lora.key])
        return lora.key not in self._num_users
