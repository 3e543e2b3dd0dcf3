"""Time edgeuq and its peers in turn, with the same threads, on Linux.

    python bench/peers/run.py DATA [--only sst2 imdb pictures sampling tabular]

The peers are installed in an environment of their own. Prepared models are kept in --work, so a
second run only times. Results go to bench/results/peers.json, one workload at a time.
"""

import argparse
import json
import math
import os
import random
import select
import signal
import statistics
import subprocess
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import tables
from preparation import install_peers, set_environment
from processor import instructions
from workloads import WORKLOADS, Contender, Workload

from edgeuq.bench.machine import describe_machine

HERE = Path(__file__).parent
TURN_SECONDS = 0.25
PROCESSES = 4  # in turn, for each contender that could be the fastest
SLOW_EVERY = 8  # a slow contender takes one turn in so many


class Worker:
    """A contender's process. It is suspended between turns, since an idle thread pool spins."""

    def __init__(self, contender: Contender, threads: int, **changes):
        arguments = contender.arguments | changes | {"threads": threads}
        self._process = subprocess.Popen(
            [contender.python, HERE / "worker.py", json.dumps([contender.function, arguments])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def send(self, rows, **plan) -> None:
        given = {"file": str(rows)} if isinstance(rows, Path) else {"rows": rows}
        self._process.send_signal(signal.SIGCONT)
        print(json.dumps(given | plan), file=self._process.stdin, flush=True)

    def run(self, seconds: float | None = None) -> dict | None:
        """Let it work for so long. Gives its answer, once it has one."""
        output = self._process.stdout
        self._process.send_signal(signal.SIGCONT)
        if done := select.select([output], [], [], seconds)[0]:
            output.readline()
        self.stopped_at = time.perf_counter()
        answer = json.loads(output.readline()) if done else None
        self._process.send_signal(signal.SIGSTOP)
        return answer

    def ask(self, rows, **plan) -> dict:
        self.send(rows, **plan)
        return self.run()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def share_the_machine(workers: dict[str, Worker], rows) -> dict[str, tuple[float, dict]]:
    """Each one's seconds and answer for a whole file, from short turns, so that drift cancels."""
    seconds, answers = dict.fromkeys(workers, 0.0), {}
    while waiting := [name for name in workers if name not in answers]:
        for name in waiting:
            start = time.perf_counter()
            if not seconds[name]:
                workers[name].send(rows, warm=False)
            if answer := workers[name].run(TURN_SECONDS):
                answers[name] = answer
            seconds[name] += workers[name].stopped_at - start
    # One that finished in a single turn has timed itself, without the cost of asking it.
    return {n: (min(seconds[n], answers[n]["seconds"][0]), answers[n]) for n in workers}


def best_settings(contender: Contender, workload: Workload, threads: int) -> dict:
    """Those of a peer's settings that are fastest on a sample of the rows."""

    def seconds(settings):
        with closing(Worker(contender, threads, **settings)) as worker:
            return min(worker.ask(workload.tuning_rows)["seconds"][0] for _ in range(2))

    return min(contender.settings, key=seconds) if contender.settings else {}


def measure(workload: Workload, threads: int, rounds: int) -> dict:
    results = {each.name: defaultdict(list) for each in workload.contenders}
    for each in workload.contenders:
        results[each.name]["settings"] = best_settings(each, workload, threads)
    rng, workers = random.Random(0), {}
    with ExitStack() as stack:
        for turn, rows in enumerate(workload.turns):
            order = rng.sample(workload.contenders, len(workload.contenders))
            # Two processes with one model differ by up to 5%, by where their weights lie in memory.
            restart = turn % math.ceil(len(workload.turns) / PROCESSES) == 0
            for each in order:
                if not turn or (restart and not each.slow and not each.unsorted):
                    if turn:
                        workers[each.name].close()
                    worker = Worker(each, threads, **results[each.name]["settings"])
                    workers[each.name] = stack.enter_context(closing(worker))
                    worker.ask(rows, singly=True)
            for each in order:
                if each.compiles_shapes and not (each.slow and turn % SLOW_EVERY):
                    workers[each.name].ask(rows, singly=True)
            for each in order:
                if not (each.slow and turn % SLOW_EVERY):
                    seconds = workers[each.name].ask(rows, singly=True)["seconds"]
                    results[each.name]["row_seconds"] += seconds
                    results[each.name]["slow_turns"] += [] if turn % SLOW_EVERY else seconds
        for each in workload.contenders:
            if each.compiles_shapes:
                workers[each.name].ask(workload.rows)
        for round_ in range(rounds):
            timed = [c for c in workload.contenders if c.whole_file and not (c.unsorted and round_)]
            shared = share_the_machine({c.name: workers[c.name] for c in timed}, workload.rows)
            for name, (seconds, answer) in shared.items():
                results[name]["file_seconds"].append(seconds)
                results[name]["probabilities"] = np.array(answer["probabilities"])
    reference = results[workload.contenders[0].name]["probabilities"]
    return {name: summarise(each, reference, workload.truth) for name, each in results.items()}


def summarise(result: dict, reference: np.ndarray, truth: np.ndarray | None) -> dict:
    summary = {"settings": result["settings"], "file_seconds": result["file_seconds"]}
    if rows := np.array(result["row_seconds"]).tolist():
        summary["row_ms"] = {
            "rows": len(rows),
            "mean": 1e3 * statistics.fmean(rows),
            "p50": 1e3 * statistics.median(rows),
            "p95": 1e3 * float(np.percentile(rows, 95)),
            "p50_slow_turns": 1e3 * statistics.median(result["slow_turns"]),
        }
    if (found := result.get("probabilities")) is not None:
        summary["same_labels"] = float(np.mean(found.argmax(1) == reference.argmax(1)))
        summary["mean_change"] = float(np.abs(found - reference).max(1).mean())
        if truth is not None:
            summary["accuracy"] = float(np.mean(found.argmax(1) == truth))
    return summary


def first_answer(contender: Contender, workload: Workload, threads: int) -> dict:
    """From the start of a new process, with the files in the page cache."""
    runs = []
    for _ in range(3):
        start = time.perf_counter()
        with closing(Worker(contender, threads)) as worker:
            kib = worker.ask(workload.turns[0][:1], warm=False)["kib"]
            runs.append({"seconds": time.perf_counter() - start, "mib": kib / 1024})
    return sorted(runs, key=lambda run: run["seconds"])[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds sst2/, imdb/ and imagenet_samples/")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--work", type=Path, default=Path("build/peers"))
    parser.add_argument("--output", type=Path, default=HERE.parent / "results/peers.json")
    parser.add_argument("--prepare-only", action="store_true")
    arguments = parser.parse_args()
    threads, work = arguments.threads, arguments.work.resolve()
    set_environment(threads)
    versions = install_peers(work)
    workloads = {name: WORKLOADS[name](work, arguments.data) for name in arguments.only}
    if arguments.prepare_only:
        return
    stored = json.loads(arguments.output.read_text()) if arguments.output.exists() else {}
    for name, workload in workloads.items():
        stored[name] = {
            "processor": describe_machine().processor,
            "instructions": instructions(),
            "threads": threads,
            "versions": versions,
            "facts": workload.facts,
            "contenders": measure(workload, threads, arguments.rounds),
            "first_answer": {
                each.name: first_answer(each, workload, threads)
                for each in workload.contenders
                if each.cold_start
            },
        }
        arguments.output.write_text(json.dumps(stored, indent=1) + "\n")
    print(tables.as_markdown(stored))


if __name__ == "__main__":
    main()
