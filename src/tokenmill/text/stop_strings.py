"""Finds stop strings in a stream of text."""


class StopScanner:
    """Holds back the end of the text for as long as it could be the start of a stop string."""

    def __init__(self, stops: list[str], include_stop: bool) -> None:
        self._stops, self._include_stop = stops, include_stop
        self._num_held = max(map(len, stops), default=1) - 1
        self._held = ""

    def add(self, new: str, may_stop: bool = True) -> tuple[str, str | None]:
        """Return the text that is safe to show, and the stop string that ended it, if one did."""
        text = self._held + new
        for stop in self._stops if may_stop else ():
            index = text.find(stop, max(len(self._held) - len(stop) + 1, 0))
            if index >= 0:
                self._held = ""
                return text[: index + len(stop) * self._include_stop], stop
        cut = max(len(text) - self._num_held, 0)
        self._held = text[cut:]
        return text[:cut], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
