"""Time early exit against the same bundle without it, and against the peers of its precision.

    python bench/peers/exits.py DATA clinc150 clinc150-int8 --model minilm-clinc150

`bench/early_exit.py fit` must have put the bundles with exits in --work.
"""

import argparse
import os
import random
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import preparation
from run import Worker, share_the_machine
from workloads import OURS, OURS_INT8, STREAMS, _ours, text_contenders

sys.path.append(str(Path(__file__).parents[1]))
from early_exit import AGREEMENTS, record

from edgeuq.modalities.sources import read_all
from edgeuq.modalities.text.reader import TextReader

ROWS_A_TURN = 10


def race(contenders, texts, threads):
    with ExitStack() as stack:
        workers = {
            each.name: stack.enter_context(closing(Worker(each, threads))) for each in contenders
        }
        for worker in workers.values():
            worker.ask(texts[:ROWS_A_TURN])
        singles = {name: [] for name in workers if STREAMS not in name}
        compiling = [each.name for each in contenders if each.compiles_shapes]
        for name in singles.keys() & compiling:
            workers[name].ask(texts, singly=True)
        chance = random.Random(0)
        for start in range(0, len(texts), ROWS_A_TURN):
            for name in chance.sample(list(singles), len(singles)):
                turn = texts[start : start + ROWS_A_TURN]
                singles[name] += workers[name].ask(turn, singly=True)["seconds"]
        for name in compiling:
            workers[name].ask(texts)
        figures = {
            name: {"file_seconds": seconds}
            for name, (seconds, _) in share_the_machine(workers, texts).items()
        }
    for name, seconds in singles.items():
        p50, p95 = (1e3 * np.percentile(seconds, [50, 95])).tolist()
        figures[name] |= {"mean_ms": 1e3 * float(np.mean(seconds)), "p50_ms": p50, "p95_ms": p95}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("task", help="the data set that the model knows, such as sst2")
    parser.add_argument("bundle", help="its name in --work: the task's, or that and -int8")
    parser.add_argument("--model", default=preparation.TEXT_MODEL, help="for the peers to convert")
    parser.add_argument("--rows", type=int, default=500, help="of the test file, drawn at random")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--work", type=Path, default=Path("build/peers"))
    given = parser.parse_args()
    work, folder, is_int8 = given.work.resolve(), given.data / given.task, "int8" in given.bundle
    preparation.set_environment(given.threads)
    preparation.install_peers(work)
    preparation.prepare_text(work, given.task, given.model, folder / "train.csv")
    contenders = [
        each for each in text_contenders(work, given.task, []) if ("int8" in each.name) == is_int8
    ]
    for agreement in AGREEMENTS:
        name = f"{OURS_INT8 if is_int8 else OURS}, exits at {agreement}"
        contenders.append(_ours(work, name, f"{given.bundle}-{agreement}", {"early_exit": True}))
    texts = random.Random(0).sample(read_all(folder / "test.csv", TextReader()).inputs, given.rows)
    figures = race(contenders, texts, given.threads)
    record(work / f"{given.bundle}.edgeuq", "times", {"rows": given.rows, "contenders": figures})


if __name__ == "__main__":
    main()
