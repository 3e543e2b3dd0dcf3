"""From a trained model to decisions, with each command shown. `make demo` runs this."""

import csv
import os
import subprocess
import sys
from pathlib import Path

LIMITS = "--max-error 0.02 --max-novelty 0.99"


def run_in_shell(command):
    """Gives what the command prints. Its progress and its warnings go straight to the terminal."""
    if command.startswith("cd "):
        os.chdir(command.removeprefix("cd "))
        return ""
    done = subprocess.run(command, shell=True, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout


def tell():
    log = []

    def step(command, shown=False):
        print(f"$ {command}", flush=True)
        output = run_in_shell(command)
        log.append(f"$ {command}\n{output}")
        print(output if shown else "", end="", flush=True)

    print("1. Train a model that sends support tickets to a team, and export it.")
    step("python examples/tickets.py", shown=True)
    step("cd demo/tickets")
    step("edgeuq export model.pt")

    print("\n2. It answers every ticket, and is sure even of one that is not meant for it.")
    step("edgeuq score --method mc --k 20 new.csv --format table", shown=True)

    print("\n3. Learn what familiar tickets are like, and how often the model is right.")
    step("edgeuq fit novelty train.csv --holdout validation.csv")
    step("edgeuq calibrate validation.csv")

    print("\n4. Allow 2% of errors and no strange tickets. The rest is deferred to a person.")
    step(f"edgeuq score new.csv {LIMITS} --format table", shown=True)

    print("\n5. Check that on tickets which nothing has seen yet, and draw a report.")
    step(f"edgeuq score test.csv {LIMITS} --keep label -o decisions.csv")
    step("edgeuq bench test.csv --max-error 0.02 -o results.json")
    step("edgeuq report results.json -o report.html")

    Path("log.txt").write_text("".join(log), encoding="utf-8")
    print(f"\n{outcome(Path('decisions.csv'))}")
    print("Open demo/tickets/report.html. The commands' whole output is beside it, in log.txt.")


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
    os.environ.pop("EDGEUQ_BUNDLE", None)  # or the demo would calibrate that bundle
    tell()
