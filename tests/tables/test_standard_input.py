import gzip
import io
import os
import subprocess
import sys

import numpy as np
import pytest

from edgeuq.errors import EdgeuqError
from edgeuq.modalities.sources import read_all, read_chunks
from edgeuq.modalities.tabular.reader import NumberReader
from edgeuq.modalities.text.reader import TextReader

pytestmark = pytest.mark.filterwarnings("ignore:.*are read in that order")

TEXT = TextReader()
TWO = NumberReader((2,))


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pipe that does not block")
@pytest.mark.parametrize(
    ("spec", "lines", "expected"),
    [
        (TWO, ["1,2\n", "3,4\r\n"], [[1, 2], [3, 4]]),
        (TWO, ["a,b\n1,2\n", "3,4\n"], [[1, 2], [3, 4]]),
        (TWO, ["[1, 2]\n", "[3, 4]\n"], [[1, 2], [3, 4]]),
        (TEXT, ["a\n", "text, and more\n"], ["a", "text, and more"]),
        (TEXT, ['id,text\n1,"a, b"\n', "2,c\n"], ["a, b", "c"]),
        (TEXT, ['label\ttext\n1\t"a\n', "0\tb\n"], ['"a', "b"]),
        (TEXT, ['{"text": "a"}\n', '{"text": "b"}\n'], ["a", "b"]),
    ],
)
def test_each_line_is_answered_as_it_arrives(monkeypatch, spec, lines, expected):
    reading, writing = os.pipe()
    os.set_blocking(reading, False)  # a read that would wait fails the test instead of hanging it
    with os.fdopen(reading) as stdin, os.fdopen(writing, "wb", buffering=0) as sender:
        monkeypatch.setattr(sys, "stdin", stdin)
        chunks = read_chunks(None, spec)
        for line, row in zip(lines, expected, strict=True):
            sender.write(line.encode())
            assert np.asarray(next(chunks).inputs).tolist() == [row]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_waiting_input_gives_full_chunks(monkeypatch, pack):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(pack(b"1,2\n" * 9000))))
    sizes = [len(chunk) for chunk in read_chunks(None, TWO)]
    assert (max(sizes), sum(sizes)) == (4096, 9000)


def test_empty_input_is_an_error(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
    with pytest.raises(EdgeuqError, match="no data rows in standard input"):
        read_all(None, TEXT)


def test_import_is_cheap():
    code = "import sys, edgeuq.tables; print({'rich', 'pyarrow', 'PIL', 'torch'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
