"""Commands as the frames of one message to the engine's process.

Pixels have frames of their own, which the socket sends from where they are. Copying those of a few dozen images into
one buffer would stop the caller for a tenth of a second.
"""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from tokenmill.core import sharing
from tokenmill.core.images import Image
from tokenmill.core.messages import Command

_BLANK = memoryview(b"")
_DECODER = msgspec.msgpack.Decoder(list[Command | sharing.Sibling])


def to_frames(commands: list[Command]) -> list[bytes | memoryview]:
    pixels = [array.data for each in commands if isinstance(each, Image) for array in each.inputs.values()]
    without_pixels = _with_pixels(commands, (_BLANK for _ in pixels))
    return [msgspec.msgpack.encode(sharing.pack(without_pixels)), *pixels]


def from_frames(frames: list[memoryview]) -> list[Command]:
    """Embeddings and pixels stay in their frames."""
    return _with_pixels(sharing.unpack(_DECODER.decode(frames[0])), iter(frames[1:]))


def _with_pixels(commands: list[Command], pixels: Iterator[memoryview]) -> list[Command]:
    def refill(image: Image) -> Image:
        return replace(image, inputs={name: replace(array, data=next(pixels)) for name, array in image.inputs.items()})

    return [refill(each) if isinstance(each, Image) else each for each in commands]
