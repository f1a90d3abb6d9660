"""Text files as people save them: any Unicode encoding, any line ends, perhaps gzipped."""

import codecs
import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from olmo_rl.errors import UsageError

MAX_ROW_SIZE = 4_000_000
"""The most characters in one row of a data file."""
CHUNK_SIZE = 1 << 18

_BYTE_ORDER_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "is a spreadsheet or a zip archive. Save it as CSV (UTF-8), or unpack it",
    b"\xd0\xcf\x11\xe0": "is a spreadsheet. Save it as CSV (UTF-8)",
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself. Run `git lfs pull`",
}
_UNDECODED = re.compile("[\udc80-\udcff]")


@contextmanager
def open_bytes(path: str | os.PathLike[str]) -> Iterator[tuple[bytes, IO[bytes]]]:
    """A file's first bytes and a stream of all of it, unzipped. "-" is standard input."""
    try:
        with ExitStack() as stack:
            stream: Any = sys.stdin.buffer if path == "-" else stack.enter_context(open(os.path.expanduser(path), "rb"))
            if stream.peek(2).startswith(b"\x1f\x8b"):
                stream = stack.enter_context(gzip.open(stream))
            yield stream.peek(64)[:64], stream
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"{path} is a damaged or unfinished gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from None


def decode(name: str, head: bytes, stream: IO[bytes]) -> Iterator[str]:
    """The text in chunks, with no byte-order mark and with every line end as a line feed."""
    for magic, problem in _NOT_TEXT.items():
        if head.startswith(magic):
            raise UsageError(f"{name} {problem}.")
    encoding = next((encoding for marks, encoding in _BYTE_ORDER_MARKS if head.startswith(marks)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in head[:2]:
        encoding = "utf-16-be" if head[0] == 0 else "utf-16-le"
    # Bad bytes are let through at first, so that the message can name their line.
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("surrogateescape"), translate=True)
    line, block = 1, b"start"
    while block:
        block = stream.read(CHUNK_SIZE)
        try:
            chunk = decoder.decode(block, final=not block)
        except UnicodeError as error:
            raise UsageError(f"{name} is damaged {encoding} text ({error}). Save it as UTF-8.") from None
        if not chunk.isascii() and (bad := _UNDECODED.search(chunk)):
            line += chunk.count("\n", 0, bad.start())
            raise UsageError(
                f"{name}, line {line}: byte 0x{ord(bad[0]) & 0xFF:02x} is not UTF-8. The file has another encoding, "
                "such as Windows-1252: save it as UTF-8."
            )
        line += chunk.count("\n")
        if chunk:
            yield chunk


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
        return "".join(decode(str(path), head, stream))
