"""Errors that a program can tell apart, in the words of whoever reads them."""

import ast
import inspect
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import edgeuq
from edgeuq import BundleError, DeviceError, OptionError, ReadOptions, RowError
from edgeuq.bench import bench
from edgeuq.calibration import calibrate
from edgeuq.export import export
from edgeuq.fit import fit_exits, fit_head
from edgeuq.monitor import Monitor, sample
from edgeuq.scoring import score
from edgeuq.serve import serve
from edgeuq.spelling import option, spelling_flags

PACKAGE = Path(edgeuq.__file__).parent
ROW = [0.0, 1.0, 2.0, 3.0]


@pytest.mark.parametrize(
    ("kind", "loading", "rows", "scoring"),
    [
        (BundleError, {"bundle": "nowhere.edgeuq"}, [ROW], {}),
        (DeviceError, {"device": "cpu:3"}, [ROW], {}),
        (OptionError, {"device": "abacus"}, [ROW], {}),
        (OptionError, {"threads": 0}, [ROW], {}),
        (OptionError, {}, [ROW], {"k": 0}),
        (OptionError, {}, [ROW], {"method": "laplace"}),
        (OptionError, {}, [ROW], {"measure": "novelty"}),
        (OptionError, {}, [ROW], {"coverage": 0.9}),
        (RowError, {}, [ROW[:3]], {}),
        (RowError, {}, [], {}),
    ],
)
def test_each_cause_has_its_class(kind, loading, rows, scoring, mlp_bundle):
    with pytest.raises(kind) as raised:
        edgeuq.load(**{"bundle": mlp_bundle} | loading).score(rows, **scoring)
    assert isinstance(raised.value, edgeuq.EdgeuqError)


@pytest.mark.filterwarnings("ignore:.*read in that order")
def test_a_row_error_gives_its_rows_number_even_after_a_pickle(mlp_bundle, tmp_path):
    (data := tmp_path / "rows.csv").write_text("1,2,3,4\n1,2,3,4\n1,x,3,4\n")
    for fail in (
        lambda: edgeuq.load(mlp_bundle).score([ROW, ROW, [np.nan] * 4]),
        lambda: score(data, mlp_bundle, output=tmp_path / "out.jsonl"),
        lambda: calibrate(([ROW] * 5, [*"abzzz"]), mlp_bundle),
    ):
        with pytest.raises(RowError, match="Row 3") as raised:
            fail()
        again = pickle.loads(pickle.dumps(raised.value))
        assert (again.row, str(again)) == (3, str(raised.value))


def test_python_is_told_the_argument_and_the_command_line_the_flag(mlp_bundle, run_cli):
    done = run_cli("score", "-b", mlp_bundle, "--dropout-rate", 0.2, input="1,2,3,4\n")
    assert "Add --method mc, or leave out --dropout-rate." in done.stderr
    with pytest.raises(OptionError, match='Add method="mc", or leave out `dropout_rate`'):
        edgeuq.load(mlp_bundle).score([ROW], dropout_rate=0.2)


def calls_and_texts():
    """The flags given to `option`, and the texts that spell a flag themselves."""
    flags, texts = set(), []
    for path in PACKAGE.rglob("*.py"):
        tree = ast.parse(path.read_text())
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and re.fullmatch(r"--?[a-z][a-z-]*", str(node.value)):
                flags |= {node.value} if "cli" not in path.parts else set()
            if isinstance(node, ast.Raise) and "cli" not in path.parts:
                parts = (n.value for n in ast.walk(node) if isinstance(n, ast.Constant))
                texts.append(" ".join(p for p in parts if isinstance(p, str) and " " in p))
    return flags, texts


def test_no_message_spells_a_flag_but_in_a_whole_command():
    commands = re.compile(r"`[^`]*`|(edgeuq (fit|calibrate|export)|pip (un)?install|cp) [^.]*")
    _, texts = calls_and_texts()
    assert len(texts) > 200
    assert [text for text in texts if re.search(r" --?[a-z]", commands.sub("", text))] == []


def test_every_flag_in_a_message_is_spelled_as_a_real_argument():
    public = (score, calibrate, bench, export, fit_exits, fit_head, ReadOptions, Monitor, serve)
    public += (edgeuq.build, sample)
    arguments = {name for each in public for name in inspect.signature(each).parameters}
    flags = calls_and_texts()[0] - {"-c", "-n", "--query-gpu"}  # of other programs
    assert len(flags) > 30
    for flag in flags:
        assert re.search(r"(\w+)(`|=)", option(flag))[1] in arguments, flag
        with spelling_flags():
            assert option(flag) == flag
