"""The names under which the prefix cache keeps things: the hash of the tokens so far, and then the group."""

_HASH_BYTES = 32


def key_of(block_hash: bytes, group: int) -> bytes:
    return block_hash + group.to_bytes(signed=True) if group else block_hash


def keys_of(block_hashes: list[bytes], group: int) -> list[bytes]:
    return [key_of(block_hash, group) for block_hash in block_hashes] if group else block_hashes


def hash_of(key: bytes) -> bytes:
    return key[:_HASH_BYTES]


def group_of(key: bytes) -> int:
    return int.from_bytes(key[_HASH_BYTES:], signed=True)
