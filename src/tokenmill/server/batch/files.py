"""Reads an OpenAI batch file, and keeps its results so that a rerun can go on where the last one ended."""

import codecs
import contextlib
import fcntl
import hashlib
import json
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tokenmill.core.errors import ConfigError
from tokenmill.web.encoding import encode
from tokenmill.web.wire import Json

_ID_PREFIX = "batch_req_"


@dataclass(frozen=True)
class Line:
    id: str  # follows from the line's content and the model, so that a rerun knows its result
    number: int
    data: bytes


def read_lines(path: Path, model: str) -> list[Line]:
    data = _read_input(path)
    first_byte = data.removeprefix(codecs.BOM_UTF8).lstrip()[:1]
    if first_byte == b"[" and data.rstrip().endswith(b"]"):
        raise ConfigError(f"{path} is a JSON array. Write one request per line, as `jq -c '.[]'` does.")
    lines = []
    occurrences = Counter[bytes]()
    for number, raw in enumerate(data.splitlines(), start=1):
        content = raw.removeprefix(codecs.BOM_UTF8).strip()  # in files that were joined, any line may have a BOM
        if content:
            digest = hashlib.sha256(model.encode() + b"\n" + content).digest()
            occurrences[digest] += 1
            line_id = f"{_ID_PREFIX}{digest[:16].hex()}_{occurrences[digest]}"
            lines.append(Line(id=line_id, number=number, data=content))
    return lines


def _read_input(path: Path) -> bytes:
    """Only UTF-16 is converted here. Other bytes stay as they are: ids hash them, and a bad line must fail alone."""
    try:
        data = path.read_bytes()
        encoding = json.detect_encoding(data)
        return data.decode(encoding).encode() if encoding == "utf-16" else data
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"The input file cannot be read: {error}. Name a local file of JSON lines.") from None


class Results:
    """The output file. Results from an earlier run are kept; its errors, and a line that a kill cut short, are not."""

    def __init__(self, path: Path, lines: list[Line], overwrite: bool) -> None:
        self.done: set[str] = set()
        try:
            self._file = path.open("ab")
            if path.is_file():  # not a pipe or a terminal
                self._lock()
                old_content = path.read_bytes()
                content = b"" if overwrite else self._keep_finished(path, old_content, {line.id for line in lines})
                if content != old_content:
                    self._replace(path, content)
        except BlockingIOError:
            raise ConfigError(f"Another run is writing {path}. Wait for it, or name another file.") from None
        except OSError as error:
            raise ConfigError(f"The output file cannot be written: {error}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):  # every result is flushed as it is added, so `add` has reported it
            self._file.close()

    def add(self, result: Json) -> None:
        try:
            self._file.write(encode(result) + b"\n")
            self._file.flush()
        except OSError as error:
            raise ConfigError(
                f"The output file cannot be written: {error}. The results so far are kept, so once that is mended, "
                "run the same command again."
            ) from None

    def _lock(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _keep_finished(self, path: Path, content: bytes, input_ids: set[str]) -> bytes:
        """Return the rows that need not run again, and add their ids to `done`."""
        rows = [row for row in content.removeprefix(codecs.BOM_UTF8).splitlines() if row.strip()]
        kept = []
        for number, row in enumerate(rows, start=1):
            try:
                result = json.loads(row)
                result_id = str(result["id"])
                has_failed = result["error"] is not None
            except (ValueError, TypeError, KeyError, RecursionError):
                if number == len(rows) and _starts_like_a_result(row):  # a kill cut it short
                    continue
                raise _foreign_row(path, number) from None
            if has_failed and result_id.startswith(_ID_PREFIX):
                continue
            if result_id not in input_ids:
                raise _foreign_row(path, number)
            if result_id not in self.done:  # files that were joined may repeat one
                self.done.add(result_id)
                kept.append(row + b"\n")
        return b"".join(kept)

    def _replace(self, path: Path, content: bytes) -> None:
        """Replace the file in one move, so that a kill at this point loses nothing."""
        target = path.resolve()
        draft = target.with_name(f".{target.name}.{os.getpid()}")
        try:
            draft.write_bytes(content)
            draft.chmod(target.stat().st_mode)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
        self._file.close()
        self._file = target.open("ab")
        self._lock()


def _starts_like_a_result(row: bytes) -> bool:
    opening = f'{{"id":"{_ID_PREFIX}'.encode()
    start = row[: len(opening)].replace(b" ", b"")  # a tool that rewrote the file may have put a space after the colon
    return opening.startswith(start[: len(opening) - 1])


def _foreign_row(path: Path, number: int) -> ConfigError:
    return ConfigError(
        f"{path} holds a line that is not a result of this input and model (line {number}). "
        "Name another output file, or pass --overwrite."
    )
