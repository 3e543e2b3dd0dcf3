"""The README, the changelog and the pages under docs/, as data."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [
    *sorted(ROOT.glob("*.md")),
    ROOT / "examples/README.md",
    *sorted(ROOT.glob("docs/**/*.md")),
]


def blocks(text):
    """The language and the text of each fenced block."""
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def commands(block):
    """The arguments of each line that runs edgeuq."""
    lines = (line for line in block.splitlines() if re.match(r"(\S*/)?edgeuq ", line))
    return [shlex.split(line, comments=True)[1:] for line in lines]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}
