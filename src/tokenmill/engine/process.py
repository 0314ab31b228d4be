"""The engine as a child process: python -m tokenmill.engine.process SOCKET_FOLDER PARENT_PID."""

import sys
from pathlib import Path

import msgspec
import zmq

from tokenmill.core.children import die_with_parent
from tokenmill.core.log import configure_logging
from tokenmill.core.messages import Command, Event
from tokenmill.engine.loop import run_engine


def main(socket_folder: Path, parent_pid: int) -> None:
    die_with_parent(parent_pid, socket_folder)
    configure_logging()
    context = zmq.Context()
    commands, events = context.socket(zmq.PULL), context.socket(zmq.PUSH)
    commands.hwm = events.hwm = 0
    commands.bind(f"ipc://{socket_folder}/commands")
    events.connect(f"ipc://{socket_folder}/events")
    decoder, encoder = msgspec.msgpack.Decoder(list[Command]), msgspec.msgpack.Encoder()

    def receive(patience_s: float | None) -> list[Command]:
        arrived: list[Command] = []
        while commands.poll(0 if arrived else None if patience_s is None else round(patience_s * 1000)):
            arrived += decoder.decode(commands.recv(copy=False).buffer)  # embeddings stay in the frame
        return arrived

    def send(event: Event) -> None:
        events.send(encoder.encode(event))

    run_engine(receive, send)
    context.destroy(linger=2000)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
