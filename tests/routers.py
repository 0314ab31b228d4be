"""What a router makes of KV cache events. It reads them as plain msgpack, with none of the engine's types."""

import msgspec
import zmq


class CacheCopy:
    """The blocks that are cached, each as the tokens from the prompt's start to its end."""

    def __init__(self):
        self.blocks = {}  # by group and hash
        self._prefixes = {None: ()}  # by hash

    def apply(self, event):
        if event["type"] == "AllBlocksCleared":
            self.blocks.clear()
            return
        parent, size = event.get("parent_block_hash"), event.get("block_size")
        for index, block_hash in enumerate(event["block_hashes"]):
            key = event["group_idx"], block_hash
            if event["type"] == "BlockRemoved":
                del self.blocks[key]
                continue
            assert key not in self.blocks and len(event["token_ids"]) == size * len(event["block_hashes"])
            # A sliding window's blocks may be cached without their parents.
            before = self._prefixes.get(parent, (None,))
            self._prefixes.setdefault(block_hash, (*before, *event["token_ids"][index * size : (index + 1) * size]))
            self.blocks[key] = self._prefixes[block_hash]
            parent = block_hash

    def num_cached(self, token_ids):
        return max((len(each) for each in self.blocks.values() if each == tuple(token_ids[: len(each)])), default=0)


class Subscriber:
    def __init__(self, topic=""):
        self.socket = zmq.Context.instance().socket(zmq.SUB)
        self.socket.rcvtimeo = 120_000
        self.socket.linger = 0
        self.socket.subscribe(topic)
        self.copy = CacheCopy()
        self.messages = []  # as their frames

    def read_until(self, condition):
        """Return the first new event that meets the condition."""
        while True:
            self.messages.append(self.socket.recv_multipart())
            _, events, self.replica = msgspec.msgpack.decode(self.messages[-1][2])
            for event in events:
                self.copy.apply(event)
            for event in filter(condition, events):
                return event

    def read_until_cleared(self):
        return self.read_until(lambda event: event["type"] == "AllBlocksCleared")

    def read_until_cached(self, token_ids):
        return self.read_until(
            lambda event: event["type"] == "BlockStored" and self.copy.num_cached(token_ids) == len(token_ids)
        )


def replay(address, first):
    """Return the frames of each batch that the server still has, from this number on."""
    with zmq.Context.instance().socket(zmq.DEALER) as socket:
        socket.rcvtimeo = 120_000
        socket.connect(address)
        socket.send(b"not a request")
        socket.send_multipart([b"", first.to_bytes(8)])
        return [frames[1:] for frames in iter(socket.recv_multipart, [b"", b"", b"\xff" * 8, b""])]
