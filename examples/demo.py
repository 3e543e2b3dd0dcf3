"""From a trained model to decisions, with each command shown. `make demo` runs this."""

import csv
import os
import subprocess
import sys
from pathlib import Path

LIMITS = "--max-error 0.02 --max-novelty 0.99"


def step(command):
    """Its progress goes to a terminal, and no further."""
    print(f"$ {command}", flush=True)
    if command.startswith("cd "):
        os.chdir(command.removeprefix("cd "))
        return
    messages = None if sys.stderr.isatty() else subprocess.PIPE
    done = subprocess.run(command, shell=True, stderr=messages, text=True)
    if done.returncode:
        sys.exit(done.stderr or done.returncode)


def tell():
    print("1. Train a model that sends support tickets to a team.")
    step("python examples/tickets.py")
    step("cd demo/tickets")

    print("\n2. Build a bundle that allows 2% of errors, and no strange tickets.")
    rows = "--train train.csv --labelled validation.csv"
    step(f"edgeuq build model.pt {rows} {LIMITS}")

    print("\n3. It carries those limits, and defers the rest to a person.")
    step("edgeuq score new.csv --format table")

    print("\n4. Check that on tickets which nothing has seen yet.")
    step("edgeuq score test.csv --keep label -o decisions.csv")

    print(outcome(Path("decisions.csv")))
    print("Open demo/tickets/model.html for the report.")


def outcome(decisions):
    with decisions.open(newline="") as file:
        rows = list(csv.DictReader(file))
    accepted = [row for row in rows if not row["defer_reason"]]

    def error(some):
        return sum(row["prediction"] != row["label"] for row in some) / len(some)

    return (
        f"The model alone is wrong on {error(rows):.1%} of these {len(rows):,} tickets.\n"
        f"edgeuq accepts {len(accepted) / len(rows):.0%} of them, "
        f"and {error(accepted):.1%} of those are wrong."
    )


if __name__ == "__main__":
    os.chdir(Path(__file__).resolve().parent.parent)
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    os.environ.pop("EDGEUQ_BUNDLE", None)  # or the demo would score with that bundle
    tell()
