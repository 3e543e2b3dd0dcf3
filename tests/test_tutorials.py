"""The demo, the README and the tutorials run as printed, and print what they show."""

import re
import subprocess
import sys

import numpy as np
import pytest

from tests.manual import ROOT, blocks
from tests.terminal import Terminal

NUMBER = re.compile(r"(?<=version )\w+|[-+]?(\d[\d,]*(\.\d+)?|\.\d+)(e-\d+)?")
pytestmark = pytest.mark.slow


@pytest.fixture
def terminal(tmp_path, monkeypatch):
    opened = Terminal(tmp_path, monkeypatch)
    yield opened
    opened.close()


def steps(page):
    """Each command or piece of Python, whether it is Python, and the output that is shown."""
    found = blocks((ROOT / page).read_text())
    for at, (language, block) in enumerate(found):
        if language == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
                yield command, False, shown
        elif language == "python":
            yield block, True, found[at + 1][1]


def wording(text):
    """Its lines without their figures, since training gives other ones on another processor."""
    return [
        " ".join(NUMBER.sub("#", line).split()) for line in text.splitlines() if line.strip("─ ")
    ]


def follow(page, terminal):
    """Gives all that was printed. A line of `...` on the page stands for any lines."""
    everything = ""
    for typed, is_python, shown in steps(page):
        printed = terminal.run_python(typed) if is_python else terminal.type(typed)
        expected, found = wording(shown), wording(printed)
        if "..." in expected:
            assert set(expected) - {"..."} <= set(found), (typed, printed)
        else:  # a terminal mixes messages among the results
            assert sorted(expected) == sorted(found), (typed, printed)
        everything += printed
    return everything


def figure(pattern, printed):
    return float(re.search(pattern.replace("#", r"([\d,.]+)"), printed)[1].replace(",", ""))


def test_the_demo(terminal, capfd):
    subprocess.run([sys.executable, "examples/demo.py"], check=True)
    printed = "".join(capfd.readouterr())
    assert len(printed.splitlines()) <= 45
    assert re.search(r"Senate bill is overdue +billing +0\.9.* yes +novel", printed)
    assert re.search(r"yes +uncertain", printed)
    assert figure("alone is wrong on #%", printed) > 5
    assert figure("accepts #%", printed) > 70 and figure("and #% of those", printed) <= 2
    assert "<svg" in (terminal.folder / "demo/tickets/model.html").read_text()


def test_the_readme(terminal):
    assert "novel" in follow("README.md", terminal)


def test_the_text_tutorial(terminal):
    printed = follow("docs/tutorials/text.md", terminal)
    assert 480 < figure("The novelty rose: since about row #,", printed) < 540
    assert figure("90% interval #% to", printed) > 5
    assert "The promise is broken." in (terminal.folder / "demo/tickets/month.html").read_text()


def test_the_camera_tutorial(terminal):
    printed = follow("docs/tutorials/camera.md", terminal)
    assert figure("With the lamp: # of", printed) > 100
    assert figure("Without it: # of", printed) <= 2


def test_the_sensor_tutorial(terminal):
    printed = follow("docs/tutorials/sensor.md", terminal)
    table = np.genfromtxt("monday.csv", str, delimiter=",", skip_header=1)
    began = float(table[table[:, -1] == "fault"][0, 0])
    assert began < figure("A fault was raised at # s", printed) < began + 8
    assert 68 < figure("The novelty rose: since about row #,", printed) < 80
