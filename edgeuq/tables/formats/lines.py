"""Lines of text from a file or a pipe, gzipped or not, in bounded memory."""

import codecs
import gzip
import io
import os
import select
import stat
import zlib
from collections.abc import Iterator

import webencodings

from edgeuq import limits
from edgeuq.errors import EdgeuqError, OptionError, RowError, first_line
from edgeuq.spelling import option
from edgeuq.tables.table import BLOCK_BYTES, BLOCK_ROWS, Block, Table

_GZIP_MAGIC = b"\x1f\x8b"
# A program that has just filled the pipe needs a moment to fill it again. A person does not.
_BULK_BYTES = 4096
_REFILL_SECONDS = 0.005


class Lines:
    """A queue of lines without their line ends. It waits for input only when it is empty."""

    def __init__(
        self,
        stream: io.BufferedReader,
        encoding: str,
        limited: bool = True,
        ended_only: bool = False,
    ) -> None:
        self._ended_only = ended_only  # whether a last line without a line end is left out
        self._limited = limited  # whether a line is at most one row
        self._stream = stream
        self._encoding = encoding
        self._decoder = _decoder(encoding)
        self._size = _file_size(stream)
        start = stream.peek(2)
        self._gzip = gzip.GzipFile(fileobj=stream) if start.startswith(_GZIP_MAGIC) else None
        self._ended = not start
        self._queue: list[str] = []  # the lines of the last read
        self._taken = 0  # of those
        self._unfinished: list[str] = []  # the pieces of the last line
        self._decoded = 0  # lines so far
        self._span = (0, 0)  # the last read, in bytes of the file

    @property
    def number(self) -> int:
        """The number of the line taken last, from 1."""
        return self._decoded - len(self._queue) + self._taken

    @property
    def waiting(self) -> bool:
        """Whether a line can be taken without reading."""
        return self._taken < len(self._queue)

    @property
    def fraction_read(self) -> float | None:
        if not self._size:
            return None
        start, end = self._span
        share = self._taken / len(self._queue) if self._queue else 1.0
        return min(1.0, (start + (end - start) * share) / self._size)

    def peek(self, count: int = BLOCK_ROWS) -> list[str]:
        """Up to `count` lines, left in the queue. Empty only at the end of the input."""
        while not self.waiting and not self._ended:
            self._fill()
        return self._queue[self._taken : self._taken + count]

    def peek_without_waiting(self) -> list[str]:
        """The next line, unless it has yet to arrive through a pipe."""
        return self.peek(1) if self.waiting or self._is_ready(0) else []

    def take(self, count: int = BLOCK_ROWS) -> list[str]:
        lines = self.peek(count)
        self._taken += len(lines)
        return lines

    def pop(self) -> str | None:
        return next(iter(self.take(1)), None)

    def skip_blank(self) -> list[int]:
        """The numbers of those that hold a tab, which may be rows of empty cells."""
        tabbed = []
        while (ahead := self.peek(1)) and not ahead[0].strip():
            self._taken += 1
            tabbed += [self.number] if "\t" in ahead[0] else []
        return tabbed

    def _fill(self) -> None:
        data = self._read()
        # The decoder waits for three bytes, which a first line of one character never sends.
        is_whole = self._ended or (not self._decoded and data[1:] == b"\n")
        try:
            text = self._decoder.decode(data, final=is_whole)
        except UnicodeDecodeError as error:
            raise self._undecodable(error.object[: error.start]) from error
        except UnicodeError as error:
            raise self._undecodable(b"") from error
        if not self._decoded and not any(self._unfinished):
            text = text.removeprefix("\ufeff")  # a named codec may keep the mark
            if "\0" in text[:16]:  # no table begins so
                raise self._undecodable(b"")
        lines = text.split("\n")
        self._unfinished.append(lines[0])  # the others are shorter than one read
        if self._limited and sum(map(len, self._unfinished)) > limits.MAX_ROW_CHARACTERS:
            raise row_too_long(self._decoded + 1)
        if len(lines) == 1 and not self._ended:
            lines = []
        else:
            lines[0] = "".join(self._unfinished)
            self._unfinished = [lines.pop()]
            lines += filter(None, self._unfinished) if self._ended and not self._ended_only else []
        self._queue, self._taken = lines, 0
        self._decoded += len(lines)
        if self._size:
            self._span = (self._span[1], self._stream.tell())

    def _read(self) -> bytes:
        """A block of bytes, or as much of one as has arrived."""
        if self._gzip:
            try:
                data = self._gzip.read(BLOCK_BYTES)
            except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                raise RowError(
                    f"The gzip data is cut short or damaged: {first_line(error)}. "
                    "Copy or download it again."
                ) from error
            self._ended = not data
            return data
        arrived = bytearray()
        while len(arrived) < BLOCK_BYTES:
            piece = self._stream.read1(BLOCK_BYTES - len(arrived))
            arrived += piece
            self._ended = not piece
            if self._ended or not self._is_ready(_REFILL_SECONDS * (len(piece) >= _BULK_BYTES)):
                break
        return bytes(arrived)

    def _is_ready(self, seconds: float) -> bool:
        try:
            return bool(self._size or select.select([self._stream], [], [], seconds)[0])
        except (OSError, ValueError):  # a stream in memory, or a pipe on Windows
            return False

    def _undecodable(self, before: bytes) -> EdgeuqError:
        line = self._decoded + before.count(b"\n") + 1
        return RowError(
            f"Line {line} is not {self._encoding} text. Name the file's encoding with "
            f"{option('--encoding')}, such as cp1252 or utf-16."
        )


def row_too_long(line: int) -> EdgeuqError:
    return RowError(
        f"The row at line {line} is longer than the limit of {limits.MAX_ROW_CHARACTERS:,} "
        "characters. Shorten it, or look for a missing line end or an unclosed quote."
    )


def _decoder(encoding: str) -> io.IncrementalNewlineDecoder:
    if encoding == "utf-8":  # the default, which gives way to a byte-order mark
        decoder = webencodings.IncrementalDecoder(encoding, errors="strict")
        return io.IncrementalNewlineDecoder(decoder, translate=True)
    try:
        "".encode(encoding)  # unlike the lookup below, refuses codecs that are not for text
    except (LookupError, UnicodeError) as error:
        raise OptionError(
            f"{option('--encoding', encoding)} is not a text encoding. Try utf-8, cp1252 or utf-16."
        ) from error
    return io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)


def _file_size(stream: io.BufferedReader) -> int | None:
    try:
        status = os.fstat(stream.fileno())
    except OSError:
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def read_text_lines(lines: Lines) -> Table:
    def blocks() -> Iterator[Block]:
        while batch := lines.take():
            yield Block([list(filter(str.strip, batch))], {}, lines.fraction_read)

    return Table(None, 1, blocks())
