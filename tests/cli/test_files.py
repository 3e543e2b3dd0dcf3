"""What the commands say of a file, and what they do to the one that they write."""

import json
import os
import pty
import re
import stat
from pathlib import Path

import numpy as np
import pytest

from edgeuq.atomic import atomic_file, atomic_folder
from edgeuq.cli import main
from edgeuq.scoring import score
from edgeuq.tables import ReadOptions

RELEASED = Path(__file__).parents[1] / "released/format-1"
COMMANDS = {
    "score": ["score"],
    "calibrate": ["calibrate"],
    "bench": ["bench"],
    "novelty": ["fit", "novelty"],
}
BAD_FILES = [
    ("numbers", "a.csv", "a,b,c,d,target\n1,2,x,4,5\n"),
    ("numbers", "a.csv", "a,b,c,d,target\n1,2,3,4,5\n,,,,\n1,2\n"),
    ("numbers", "a.csv", "1,2,3,4,5,6\n"),
    ("numbers", "a.txt", "# d [m] c [m] b a\n1 2 3 4\n"),
    ("text", "a.csv", "text,label\n,1\n"),
    ("text", "a.csv", "p,q\nfine,1\n"),
    ("text", "a.csv", "text,body\nfine,1\n"),
    ("text", "a.txt", "fine\t1\n"),
    ("text", "a.jsonl", "fine\n"),
    ("text", "a.csv", "text\n\udce9\n"),
]


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_remedy_names_only_flags_of_the_command_that_gave_it(run_cli, copy_of, tmp_path, name):
    command = main
    for word in COMMANDS[name]:
        command = command.get_command(None, word)
    flags = {flag for each in command.params for flag in each.opts}
    bundles = {kind: copy_of(RELEASED / f"{kind}.edgeuq") for kind in ("numbers", "text")}
    offered = set()
    for kind, file, content in BAD_FILES:
        (tmp_path / file).write_text(content, errors="surrogateescape")
        done = run_cli(*COMMANDS[name], file, "-b", bundles[kind])
        assert done.exit_code == 1 and "Unexpected" not in done.stderr
        offered |= set(re.findall(r"--[a-z-]+", done.stderr))
    assert {"--label-column", "--text-column", "--encoding"} <= offered <= flags
    assert ({"--on-error", "--keep"} <= offered) == (name == "score")


def test_an_npz_and_a_workbook_calibrate_as_a_csv_does(run_cli, copy_of, tmp_path):
    import pandas as pd

    rows = np.random.default_rng(0).normal(size=(120, 5)).round(4)
    frame = pd.DataFrame(rows, columns=[*"abcd", "y"])
    frame.to_csv(tmp_path / "a.csv", sep=";", decimal=",")
    frame.to_excel(tmp_path / "a.xlsx")
    np.savez(tmp_path / "a.npz", X=rows[:, :4], y=rows[:, 4])
    options = ("-b", copy_of(RELEASED / "numbers.edgeuq"), "--method", "gaussian", "--force")
    printed = {run_cli("calibrate", f"a.{end}", *options).stdout for end in ("csv", "xlsx", "npz")}
    assert len(printed) == 1 and "RMSE" in printed.pop()


@pytest.mark.parametrize("form", ["csv", "jsonl", "table"])
@pytest.mark.parametrize("is_named", [False, True])
def test_escapes_reach_a_terminal_as_text(tmp_path, monkeypatch, form, is_named):
    text = "\x1b[31mred\x9b0m\x07\rover"
    (data := tmp_path / "a.json").write_text(json.dumps([{"text": text}]))
    options = {"output_format": form, "reading": ReadOptions(keep=("text",))}
    screen, terminal = pty.openpty()
    with os.fdopen(terminal, "w", encoding="utf-8") as stream, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", stream)
        output = os.ttyname(terminal) if is_named else None
        score(data, RELEASED / "text.edgeuq", output=output, **options)
        shown = os.read(screen, 65536).decode().replace("\r\n", "")
    os.close(screen)
    assert "[31mred" in shown and shown.isprintable()
    assert form != "jsonl" or json.loads(shown)["text"] == text
    score(data, RELEASED / "text.edgeuq", output=tmp_path / "out", **options)
    assert form != "csv" or text.encode() in (tmp_path / "out").read_bytes()


@pytest.mark.parametrize("earlier", [0o600, 0o664, 0o444])
def test_an_overwritten_file_keeps_its_mode(run_cli, tmp_path, earlier):
    (output := tmp_path / "out.csv").touch()
    (tmp_path / "new.csv").touch()
    usual = mode(tmp_path / "new.csv")
    output.chmod(earlier)
    for name in ("out.csv", "other.csv"):
        run_cli("score", "--text", "fine", "-b", RELEASED / "text.edgeuq", "-o", name)
    assert "prediction" in output.read_text()
    assert (mode(output), mode(tmp_path / "other.csv")) == (earlier, usual)
    with atomic_file(output) as stream:
        assert mode(Path(stream.name)) == earlier  # before anything is written


def test_a_replaced_folder_keeps_its_modes(tmp_path):
    (folder := tmp_path / "kept").mkdir()
    (folder / "a").touch(0o600)
    folder.chmod(0o750)
    with atomic_folder(folder) as new:
        (new / "a").write_text("new")
    assert ((folder / "a").read_text(), mode(folder / "a"), mode(folder)) == ("new", 0o600, 0o750)
