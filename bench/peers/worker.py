"""Holds one contender in a process of its own, and times it when asked on standard input."""

import json
import os
import sys
import time
import warnings

import contenders
import numpy as np


def main():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print, and must not garble the answers
    warnings.simplefilter("ignore")
    name, arguments = json.loads(sys.argv[1])
    predict = getattr(contenders, name)(**arguments)
    for line in sys.stdin:
        plan = json.loads(line)
        rows = np.load(plan["file"]) if "file" in plan else plan["rows"]
        batches = [rows[i : i + 1] for i in range(len(rows))] if plan.get("singly") else [rows]
        if plan.get("warm", True):
            predict(rows[:1])  # wakes the threads, which slept while the others ran
        seconds, results = [], []
        for batch in batches:
            start = time.perf_counter()
            results.append(predict(batch))
            seconds.append(time.perf_counter() - start)
        print(file=answers)  # stops the clock, which must not count the writing of the answer
        with open("/proc/self/status") as status:  # noqa: PTH123 (pathlib would add to start-up)
            peak = next(int(each.split()[1]) for each in status if each.startswith("VmHWM"))
        kept = [] if plan.get("singly") else np.concatenate(results)[:2000].tolist()
        print(json.dumps({"seconds": seconds, "probabilities": kept, "kib": peak}), file=answers)


if __name__ == "__main__":
    main()
