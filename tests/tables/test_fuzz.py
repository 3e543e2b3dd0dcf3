"""Every data reader, on damaged files: rows or a clear error, and nothing else."""

import gzip
import io
import json

import numpy as np
import pytest

from edgeuq.modalities.image import Images
from edgeuq.modalities.image.pixels import ImageSettings, prepare_image
from edgeuq.modalities.sources import read_all
from edgeuq.modalities.tabular.reader import NumberReader
from edgeuq.modalities.text.reader import TextReader
from edgeuq.tables import ReadOptions
from edgeuq.tables.labels import match_labels
from edgeuq.tables.results.writer import open_results
from edgeuq.tasks.regression import parse_targets
from tests.fuzzing import damaged_bytes, damaged_json, fuzz

TEXTS = [TextReader(), TextReader(pairs=True), Images(None, ()).reader]
NUMBERS = [NumberReader(shape) for shape in [(2,), (2, 1), (None,)]]
NUMBERS.append(NumberReader((2,), ("a", "b")))
TEXT_ROWS = [{"id": n, "text": f'a "fine",\nfilm é {n}', "label": n % 2} for n in range(4)]
NUMBER_ROWS = [{"id": n, "a": n + 0.5, "b": -n, "label": n % 2} for n in range(4)]
LIST_ROWS = [{"id": n, "x": [n + 0.5, -n], "label": n % 2} for n in range(4)]
ARRAY = np.arange(8.0).reshape(4, 2)


def saved(save, *arguments, **options):
    save(stream := io.BytesIO(), *arguments, **options)
    return stream.getvalue()


def json_lines(rows):
    return "\n".join(map(json.dumps, rows if isinstance(rows, list) else [rows])).encode()


def parquet(rows, **options):
    import pyarrow.parquet

    table = pyarrow.Table.from_pylist(rows)
    return saved(lambda stream: pyarrow.parquet.write_table(table, stream, **options))


def workbook(rows):
    import pandas

    return saved(pandas.DataFrame(rows).to_excel, index=False)


TEXT_CSV = b'id,text,label\n1,"a ""fine"",\nfilm",1\n2,dull,0\r\n3,good \xc3\xa9,1\n'
SAMPLES = {
    "csv": lambda: [
        (TEXTS, TEXT_CSV),
        (NUMBERS, b"id,a,b,label\n1,1.5,-2,1\n2,1e3,0.25,0\n3,4,5,1\n"),
        (NUMBERS, b"Title;;\n\nid;a;b;label\n1;1,5;-2;1\n2;1234;0,25;0\n"),
    ],
    "csv.gz": lambda: [(TEXTS, gzip.compress(TEXT_CSV, mtime=0))],
    "tsv": lambda: [(TEXTS, b'id\ttext\tlabel\n1\t"a\nfilm"\t1\n2\t"dull" film\t0\n3\tok\t1\n')],
    "txt": lambda: [(TEXTS, b"a fine film\nnot bad, not good\n"), (NUMBERS, b"# c\n1 2\n3.5 4\n")],
    "jsonl": lambda: [
        (TEXTS, json_lines(TEXT_ROWS)),
        *((NUMBERS, json_lines(rows)) for rows in (NUMBER_ROWS, LIST_ROWS, ARRAY.tolist())),
    ],
    "json": lambda: [
        (TEXTS, json.dumps(TEXT_ROWS, indent=1).encode()),
        *((NUMBERS, json.dumps(rows).encode()) for rows in (NUMBER_ROWS, ARRAY.tolist())),
        (NUMBERS, b'{"a": {"0": 1, "1": 2}, "b": {"0": 3, "1": 4}}'),
    ],
    "xlsx": lambda: [(TEXTS, workbook(TEXT_ROWS)), (NUMBERS, workbook(NUMBER_ROWS))],
    "dat": lambda: [
        (TEXTS, b'"text" "label"\n"1" "a \\"fine\\" film" 1\n"2" "dull" 0\n'),
        (NUMBERS, b"# b a label\n1.5 2 0\n3 4 1\n# end\n"),
    ],
    "parquet": lambda: [
        (TEXTS, parquet(TEXT_ROWS, compression=None, store_schema=False)),
        (NUMBERS, parquet(NUMBER_ROWS)),
        (NUMBERS, parquet(LIST_ROWS, compression=None, store_schema=False)),
    ],
    "npy": lambda: [(NUMBERS, saved(np.save, rows)) for rows in (ARRAY, ARRAY.copy("F"))],
    "npz": lambda: [
        (NUMBERS, saved(np.savez, ARRAY)),
        (NUMBERS, saved(np.savez_compressed, ARRAY.copy("F"))),
        (NUMBERS, saved(np.savez, X=ARRAY, y=[0, 1, 0, 1], id=list("abcd"), columns=["b", "a"])),
    ],
}


def read_and_write(path, spec, rng):
    """Every row must be accounted for, and whatever was read must be writable."""
    keep = rng.choice([(), ("id",)])
    options = ReadOptions(
        keep=keep,
        on_error=rng.choice(["stop", "skip"]),
        header=rng.random() < 0.9,
        encoding=rng.choice(["utf-8"] * 8 + ["cp1252", "utf-16"]),
    )
    chunk = read_all(path, spec, options, labelled=rng.random() < 0.5)
    total = len(chunk) + len(chunk.errors)
    assert sorted([*chunk.numbers, *chunk.errors]) == list(range(1, total + 1))
    assert len(chunk.inputs) == len(chunk)
    assert spec.noun != "numbers" or np.isfinite(chunk.inputs.astype(np.float32)).all()
    with open_results(None, rng.choice(["csv", "jsonl", "table"]), (), skips=True) as results:
        results.write(chunk, {"prediction": np.zeros(len(chunk))})
    if chunk.labels and rng.random() < 0.5:
        match_labels(chunk.labels, chunk.numbers, ["no", "yes"])
    elif chunk.labels:
        parse_targets(chunk.labels, chunk.numbers)


@pytest.mark.parametrize("suffix", SAMPLES)
def test_damaged_bytes(suffix, tmp_path):
    samples, path = SAMPLES[suffix](), tmp_path / f"data.{suffix}"

    def attempt(rng):
        specs, content = rng.choice(samples)
        path.write_bytes(damaged_bytes(content, rng) if rng.random() < 0.97 else content)
        read_and_write(path, rng.choice(specs), rng)

    fuzz(150 if suffix == "xlsx" else 400, attempt)


def test_valid_json_with_the_wrong_values(tmp_path):
    def attempt(rng):
        specs, rows = rng.choice([(TEXTS, TEXT_ROWS), (NUMBERS, NUMBER_ROWS), (NUMBERS, LIST_ROWS)])
        path = tmp_path / "data.jsonl"
        path.write_bytes(json_lines(json.loads(damaged_json(json.dumps(rows), rng))))
        read_and_write(path, rng.choice(specs), rng)

    fuzz(400, attempt)


def test_arrays_with_false_headers(tmp_path):
    def attempt(rng):
        sizes = [-2, -1, 0, 1, 2, 2, 2, 4, 4, 2**23, 2**40, 2**70, True]
        header = {
            "descr": rng.choice(["<f8", "<f8", ">f4", "<f16", "|b1", "|O", "<U0", "<c8", "2f4"]),
            "fortran_order": rng.random() < 0.5,
            "shape": tuple(rng.choices(sizes, k=rng.choice([0, 1, 2, 2, 2, 3, 70]))),
        }
        content = saved(np.lib.format.write_array_header_1_0, header) + ARRAY.tobytes()
        (tmp_path / "data.npy").write_bytes(content)
        read_and_write(tmp_path / "data.npy", rng.choice(NUMBERS), rng)

    fuzz(400, attempt)


def test_damaged_images(tmp_path, monkeypatch):
    import PIL.Image

    # A false size just under the real limit takes seconds, and over a gigabyte.
    monkeypatch.setattr("edgeuq.modalities.image.pixels.MAX_IMAGE_PIXELS", 10**6)
    image = PIL.Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype="u1"))
    (exif := image.getexif())[274] = 6
    formats = ["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM"]
    samples = [saved(image.save, name, exif=exif) for name in formats]

    def attempt(rng):
        (tmp_path / "a.png").write_bytes(damaged_bytes(rng.choice(samples), rng))
        (path,) = read_all(tmp_path, Images(None, ()).reader).inputs
        assert prepare_image(path, ImageSettings(size=(4, 4))).shape == (3, 4, 4)

    fuzz(200, attempt)
