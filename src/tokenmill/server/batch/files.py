"""Reads an OpenAI batch file, and keeps its results so that a rerun can go on where the last one ended."""

import codecs
import fcntl
import hashlib
import json
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tokenmill.core.errors import ConfigError
from tokenmill.web.wire import Json, encode


@dataclass(frozen=True)
class Line:
    id: str  # follows from the line's content and the model, so that a rerun knows its result
    number: int
    data: bytes


def read_lines(path: Path, model: str) -> list[Line]:
    try:
        data = path.read_bytes()
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            data = data.decode("utf-16").encode()
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"The input file cannot be read: {error}. Name a local file of JSON lines.") from None
    if data.removeprefix(codecs.BOM_UTF8).lstrip()[:1] == b"[" and data.rstrip().endswith(b"]"):
        raise ConfigError(f"{path} is a JSON array. Write one request per line, as `jq -c '.[]'` does.")
    lines, seen = [], Counter[bytes]()
    for number, raw in enumerate(data.splitlines(), start=1):
        if content := raw.removeprefix(codecs.BOM_UTF8).strip():
            digest = hashlib.sha256(model.encode() + b"\n" + content).digest()
            seen[digest] += 1
            lines.append(Line(f"batch_req_{digest[:16].hex()}_{seen[digest]}", number, content))
    return lines


class Results:
    """The output file. Results from an earlier run are kept; its errors, and a line that a kill cut short, are not."""

    def __init__(self, path: Path, lines: list[Line], overwrite: bool) -> None:
        self.done: set[str] = set()
        try:
            self._file = path.open("ab")
            if path.is_file():  # not a pipe or a terminal
                self._lock()
                self._keep_finished(path, {line.id for line in lines}, overwrite)
        except BlockingIOError:
            raise ConfigError(f"Another run is writing {path}. Wait for it, or name another file.") from None
        except OSError as error:
            raise ConfigError(f"The output file cannot be written: {error}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, result: Json) -> None:
        self._file.write(encode(result) + b"\n")
        self._file.flush()

    def _lock(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _keep_finished(self, path: Path, wanted: set[str], overwrite: bool) -> None:
        old, kept = path.read_bytes(), []
        rows = [] if overwrite else [row for row in old.removeprefix(codecs.BOM_UTF8).splitlines() if row.strip()]
        for index, row in enumerate(rows):
            try:
                result = json.loads(row)
                result_id, has_failed = str(result["id"]), result["error"] is not None
            except (ValueError, TypeError, KeyError, RecursionError):
                if index == len(rows) - 1 and b'{"id":"batch_req_'.startswith(row[:17].replace(b" ", b"")[:16]):
                    continue
                result_id, has_failed = "", False
            if has_failed and result_id.startswith("batch_req_"):
                continue
            if result_id not in wanted:
                raise ConfigError(
                    f"{path} holds a line that is not a result of this input and model (line {index + 1}). "
                    "Name another output file, or pass --overwrite."
                )
            if result_id not in self.done:  # files that were joined may repeat one
                self.done.add(result_id)
                kept.append(row + b"\n")
        if (content := b"".join(kept)) != old:
            # Replaced in one move, so that a kill now loses nothing.
            target = path.resolve()
            fresh = target.with_name(f".{target.name}.{os.getpid()}")
            fresh.write_bytes(content)
            fresh.chmod(target.stat().st_mode)
            fresh.replace(target)
            self._file.close()
            self._file = target.open("ab")
            self._lock()
