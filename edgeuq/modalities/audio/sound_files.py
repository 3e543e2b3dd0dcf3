"""A sound file's samples, all of them. libsndfile alone would pass over several kinds of loss."""

import functools
import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from edgeuq.arrays import Array
from edgeuq.errors import RowError, first_line, needs_extra
from edgeuq.tables.table import FileContent

# libsndfile tells of these only in its log.
_SOUND_SIZE = re.compile(r"^ *(?:data|SSND|Riff size) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
_SIZES = re.compile(r"^ *(?:RIFF|FORM|Riff size|data|SSND) *: (\d+)\b", re.MULTILINE)
_MENDED = "Fixing it"  # of a header without sizes
_UNKNOWN_SIZE = 0x7FFF0000  # and above: what a recorder writes that cannot seek back
_TAGS = (b"ID3", b"id3 ", b"TAG", b"APETAGEX", b"LIST")
_OGG_START = b"OggS\0\2"
_NEAR_BYTES = 2**17  # more than a page of Ogg, and than its decoder reads ahead
_MOST_BIT_RATES = 64  # an MP3's largest frame, as a multiple of its smallest
_SHORT = "ends before its header says, or lacks its end. Copy, convert or record it again."
_MORE = (
    "holds more sound than its header gives as its length, as when files were joined or a "
    "recorder was cut off. Convert it to a new WAV or FLAC file."
)


class SoundFile:
    def __init__(self, stream: BinaryIO, name: str) -> None:
        self._stream, self._name = stream, name
        self._size = stream.seek(0, io.SEEK_END)
        self._file = self._open()
        self._is_counted = True
        if self._file.format == "MP3":
            # Without a frame that counts the others, libsndfile guesses a length from the first
            # frame and the file's size, and stops there.
            self._is_counted = self._has_counting_frame()
            self._file = self._open(1 if self._is_counted else _MOST_BIT_RATES)
        self.rate: int = self._file.samplerate
        self.channels: int = self._file.channels
        self.most_frames: int = self._file.frames
        sizes = _SOUND_SIZE.search(self._file.extra_info)
        if sizes and int(sizes[2]) + 1 < int(sizes[1]) < _UNKNOWN_SIZE:
            raise RowError(f"{name} {_SHORT}")

    def blocks(self, size: int) -> Iterator[Array]:
        """Float32 [size, channels]. Whoever reads them to the end has had the whole file."""
        file, count = self._file, 0
        while len(block := file.read(size, "float32", always_2d=True)):
            count += len(block)
            yield block
        is_cut = file.format == "MP3" and self._is_counted and count < file.frames
        if self._has_more():
            raise RowError(f"{self._name} {_MORE}")
        if is_cut or (file.format == "OGG" and not self._has_last_page()):
            raise RowError(f"{self._name} {_SHORT}")

    def _has_last_page(self) -> bool:
        """Whole, and marked as the last. The log says otherwise of many a sound file."""
        page = self._read(max(self._size - _NEAR_BYTES, 0), _NEAR_BYTES).rpartition(b"OggS\0")[2]
        if len(page) < 22 or not page[0] & 4:
            return False
        return len(page) >= 22 + page[21] + sum(page[22 : 22 + page[21]])

    def _has_more(self) -> bool:
        import soundfile

        file, end = self._file, self._stream.tell()
        if file.format == "OGG":
            return _OGG_START in self._read(max(end - _NEAR_BYTES, 1), 2 * _NEAR_BYTES)
        if file.format == "MP3" and end < self._size:
            with suppress(soundfile.LibsndfileError):
                rest = self._read(end, self._size)
                rest = rest[128:] if rest.startswith(b"TAG") else rest
                return bool(soundfile.info(io.BytesIO(rest)).frames)
        # Some programs state too small a file, but the right size of its sound.
        stated = 44 + max(map(int, _SIZES.findall(file.extra_info)), default=self._size)
        if stated + 1024 > self._size or _MENDED in file.extra_info:
            return False
        rest = self._read(stated - 36, _NEAR_BYTES)
        return bool(rest[36:].strip(b"\0")) and not any(tag in rest[:64] for tag in _TAGS)

    def _has_counting_frame(self) -> bool:
        """Opening the file has left the stream just past any tag and the first frames."""
        start = self._read(max(self._stream.tell() - 4096, 0), 4096)
        return bool(re.search(rb"\0{7}(Xing|Info)\0\0\0", start))

    def _read(self, start: int, size: int) -> bytes:
        self._stream.seek(start)
        return self._stream.read(size)

    def _open(self, stretch: int = 1) -> Any:
        import soundfile

        self._stream.seek(0)
        source: Any = self._stream
        if stretch > 1:
            source = _Stretched(self._stream, stretch * self._size)
        elif isinstance(source, io.FileIO) and sys.platform != "win32":
            source = os.dup(source.fileno())  # libsndfile then reads it without calling Python
        return _forward_only(soundfile.SoundFile)(source)


class _Stretched:
    """A stream that claims to be longer than it is."""

    def __init__(self, stream: BinaryIO, size: int) -> None:
        self._stream, self._size = stream, size
        self.tell = stream.tell

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        is_end = whence == io.SEEK_END and not offset
        return self._stream.seek(self._size) if is_end else self._stream.seek(offset, whence)

    def read(self, size: int) -> bytes:
        return self._stream.read(size)


@contextmanager
def open_sound(path: Path | FileContent) -> Iterator[SoundFile]:
    with needs_extra("audio", "Reading audio files"):
        import soundfile

    try:
        with _unnamed(path) as stream:
            yield SoundFile(stream, str(path))
    except soundfile.LibsndfileError as error:
        cause = error.error_string.removeprefix("Error : ").rstrip(".")
        raise RowError(
            f"Cannot read {path} as audio: {cause}. Give a whole WAV, FLAC, OGG or MP3 file."
        ) from error
    except (OSError, ValueError) as error:
        raise RowError(f"Cannot read {path}: {first_line(error)}. Check the path.") from error


@contextmanager
def _unnamed(path: Path | FileContent) -> Iterator[BinaryIO]:
    """Opened by its descriptor, so that its contents alone say what it is, as on a worker."""
    if isinstance(path, FileContent):
        yield io.BytesIO(path.content)
        return
    with path.open("rb", 0) as named, open(named.fileno(), "rb", 0, closefd=False) as stream:
        yield stream


@functools.cache
def _forward_only(sound_file: type) -> Any:
    """soundfile seeks after each block if it can, which silences the next frames of an MP3."""
    return type("ForwardOnly", (sound_file,), {"seekable": lambda self: False})
