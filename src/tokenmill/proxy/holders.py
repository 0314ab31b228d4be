"""Finds the decode server that holds a stored response.

The proxy only remembers a guess. If that is wrong, or was lost in a restart, it asks the other servers in turn.
"""

import json
import re
from collections import OrderedDict

from tokenmill.proxy.bodies import Fields
from tokenmill.proxy.upstreams import Upstream

RESPONSES_PATH = "/v1/responses"
_STORED_RESPONSE_PATH = re.compile(f"{RESPONSES_PATH}/([^/]+)")
_MAX_GUESSES = 1 << 17
_MAX_ID_BYTES = 1 << 15


def named_response(path: str, fields: Fields) -> str | None:
    """Return the id of the stored response that a request needs, if it needs one."""
    if found := _STORED_RESPONSE_PATH.match(path):
        return found[1]
    previous = fields.get("previous_response_id", b"")
    if path == RESPONSES_PATH and previous.startswith(b'"') and len(previous) <= _MAX_ID_BYTES:
        return json.loads(previous) or None
    return None


class Holders:
    def __init__(self) -> None:
        self._by_hash: OrderedDict[int, Upstream] = OrderedDict()  # of the id, whose length is the client's choice

    def guess(self, response_id: str) -> Upstream | None:
        return self._by_hash.get(hash(response_id))

    def remember(self, response_id: str, server: Upstream) -> None:
        self._by_hash[hash(response_id)] = server
        self._by_hash.move_to_end(hash(response_id))
        if len(self._by_hash) > _MAX_GUESSES:
            self._by_hash.popitem(last=False)
