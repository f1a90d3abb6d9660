"""Text files as people save them: Unicode or Windows-1252, any line ends, perhaps gzipped."""

import codecs
import gzip
import io
import os
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from olmo_rl.errors import UsageError

MAX_ROW_SIZE = 4_000_000
"""The most characters in one row of a data file."""
CHUNK_SIZE = 1 << 18
SAMPLE_SIZE = 1 << 20
"""The bytes at the start of a file from which its encoding is told."""

_ENCODINGS = (
    "ascii",
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "utf-32-le",
    "utf-32-be",
    "cp1252",
)
_NOT_TEXT = {
    b"PK\x03\x04": "is a spreadsheet or a zip archive. Save it as CSV (UTF-8), or unpack it",
    b"\xd0\xcf\x11\xe0": "is a spreadsheet. Save it as CSV (UTF-8)",
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself. Run `git lfs pull`",
}


@contextmanager
def open_bytes(path: str | os.PathLike[str]) -> Iterator[tuple[bytes, IO[bytes]]]:
    """A file's first `SAMPLE_SIZE` bytes and a stream of the rest, unzipped. "-" is standard input."""
    try:
        with ExitStack() as stack:
            stream: Any = sys.stdin.buffer if path == "-" else stack.enter_context(open(os.path.expanduser(path), "rb"))
            if stream.peek(2).startswith(b"\x1f\x8b"):
                stream = stack.enter_context(gzip.open(stream))
            head = stream.read(SAMPLE_SIZE)
            for magic, problem in _NOT_TEXT.items():
                if head.startswith(magic):
                    raise UsageError(f"{path} {problem}.")
            yield head, stream
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"{path} is a damaged or unfinished gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from None


def detect_encoding(head: bytes) -> str:
    import chardet

    found = chardet.detect(head, max_bytes=SAMPLE_SIZE, include_encodings=_ENCODINGS)["encoding"]
    return "utf-8" if found in (None, "ascii") else str(found)


def check_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise UsageError(f"There is no text encoding '{encoding}'. Give one such as utf-8 or windows-1252.") from None


def decode(name: str, head: bytes, stream: IO[bytes], encoding: str) -> Iterator[str]:
    """The text in chunks, with no byte-order mark and with every line end as a line feed."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    start = io.BytesIO(head)
    line, mark = 1, "\ufeff"
    while True:
        block = start.read(CHUNK_SIZE) or stream.read(CHUNK_SIZE)
        try:
            chunk = decoder.decode(block, final=not block)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object.count(b"\n", 0, error.start)
            raise UsageError(
                f"{name}, line {line}: the text is not valid {encoding}. Save the file as UTF-8 or, for data, name its "
                "encoding with the source's `encoding` (--encoding)."
            ) from None
        if chunk:
            line += chunk.count("\n")
            chunk, mark = chunk.removeprefix(mark), ""
        if chunk:
            yield chunk
        if not block:
            return


def split_lines(name: str, chunks: Iterable[str]) -> Iterator[str]:
    """Lines with their line feeds. One that is too long is refused before the rest of it is read."""
    count, rest = 0, ""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split("\n")
        if len(lines[0] if lines else rest) > MAX_ROW_SIZE:
            raise row_too_large(f"{name}, line {count + 1}")
        count += len(lines)
        yield from (line + "\n" for line in lines)
    if rest:
        yield rest


def row_too_large(where: str) -> UsageError:
    return UsageError(
        f"{where}: the row is larger than the limit of {MAX_ROW_SIZE:,} characters. Shorten or remove it."
    )


def read_text(path: str | os.PathLike[str]) -> str:
    """The whole of a small file, such as a config or a template."""
    with open_bytes(path) as (head, stream):
        return "".join(decode(str(path), head, stream, detect_encoding(head)))
