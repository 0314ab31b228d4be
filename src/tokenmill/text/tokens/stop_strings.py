"""Finds stop strings in a stream of text."""


class StopScanner:
    """Holds back the end of the text for as long as it could be the start of a stop string."""

    def __init__(self, stops: list[str], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._num_held = max(map(len, stops), default=1) - 1
        self._held = ""

    def add(self, new: str, may_stop: bool = True) -> tuple[str, str | None]:
        """Return the text that is safe to show, and the stop string that ended it, if one did."""
        text = self._held + new
        if may_stop:
            for stop in self._stops:
                earliest = max(len(self._held) - len(stop) + 1, 0)  # a match must end in the new text
                index = text.find(stop, earliest)
                if index >= 0:
                    self._held = ""
                    end = index + len(stop) if self._include_stop else index
                    return text[:end], stop
        cut = max(len(text) - self._num_held, 0)
        self._held = text[cut:]
        return text[:cut], None

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held
