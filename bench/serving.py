"""What `edgeuq serve` adds to a row's time, how much it scores under load, and whether it lasts.

python bench/serving.py latency sst2.edgeuq DATA/sst2/validation.csv
python bench/serving.py throughput sst2.edgeuq DATA/sst2/validation.csv
python bench/serving.py soak

The clients run on the server's machine, so their own processor time is given too. The soak
reads the server's memory from /proc.
"""

import argparse
import csv
import http.client
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

import edgeuq
from edgeuq import scoring
from edgeuq.calibration import calibrate

TINY = Path(__file__).parent.parent / "tests/released/format-1/numbers.edgeuq"
CLIENTS, LATENCY_BLOCK = 16, 10

Connection = http.client.HTTPConnection


@contextmanager
def server(bundle: Path, *flags: str) -> Iterator[Callable[[], closing[Connection]]]:
    command = [sys.executable, "-m", "edgeuq", "serve", "-b", str(bundle), "--port", "0", *flags]
    environment = os.environ | {"EDGEUQ_API_KEY": ""}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            address = next(filter(None, (re.search(r"http://(\S+)", x) for x in process.stderr)))[1]
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield lambda: closing(Connection(address))
        finally:
            process.terminate()
            process.wait()


def post(connection: Connection, body: bytes) -> tuple[int, dict, str | None]:
    connection.request("POST", "/predict", body, {"content-type": "application/json"})
    response = connection.getresponse()
    return response.status, json.load(response), response.getheader("edgeuq-version")


def request(row: object) -> bytes:
    return json.dumps({"inputs": [row]}).encode()


def metrics(connect: Callable[[], closing[Connection]]) -> dict[str, float]:
    with connect() as connection:
        connection.request("GET", "/metrics")
        lines = connection.getresponse().read().decode().splitlines()
    return {x.rpartition(" ")[0]: float(x.rpartition(" ")[2]) for x in lines if x[0] != "#"}


def in_parallel(connect: Callable, items: Iterable, work: Callable, clients: int) -> None:
    """Each client has one connection, and sends its next request when it has its answer."""
    shared = iter(items)

    def client(_: int) -> None:
        with connect() as connection:
            for item in shared:
                work(connection, item)

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients)))


def timed(call: Callable, *arguments: object) -> tuple[float, float]:
    """Milliseconds on the clock, and of this thread's processor time."""
    clock, own = time.perf_counter(), time.thread_time()
    call(*arguments)
    return 1000 * (time.perf_counter() - clock), 1000 * (time.thread_time() - own)


def post_bare(connection: Connection, body: bytes) -> dict:
    """As a compiled client would: one write, and no work on the headers but their length."""
    start = b"POST /predict HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % len(body)
    connection.sock.sendall(start + body)
    head, _, answer = connection.sock.recv(2**16).partition(b"\r\n\r\n")
    length = int(head.partition(b"content-length: ")[2].partition(b"\r")[0])
    while len(answer) < length:
        answer += connection.sock.recv(2**16)
    return json.loads(answer)


def latency(bundle: Path, texts: list[str]) -> None:
    """They take turns, so that all meet the same weather."""
    model = edgeuq.load(bundle)
    with server(bundle) as connect, connect() as connection:
        connection.connect()
        ways = {
            "in Python": lambda text: model.score(text).fields(),
            "a bare socket": lambda text: post_bare(connection, request(text))["results"],
            "http.client": lambda text: post(connection, request(text))[1]["results"],
        }
        times: dict[str, list[tuple[float, float]]] = {name: [] for name in ways}
        for block, start in enumerate(range(0, len(texts), LATENCY_BLOCK)):
            for name in np.roll(list(ways), block):
                time.sleep(0.1)  # until the other's threads have stopped spinning
                ways[name](texts[start - 1])
                times[name] += [timed(ways[name], x) for x in texts[start : start + LATENCY_BLOCK]]
    own = np.transpose(times.pop("in Python"))[0]
    print(f"p50 in Python: {np.median(own):.2f} ms")
    for name, pairs in times.items():
        asked, client = np.transpose(pairs)
        print(
            f"Through {name}: {np.median(asked) - np.median(own):.2f} ms added to p50, a median "
            f"of {np.median(asked - own):.2f} to a row. The client took {np.median(client):.2f} ms."
        )


def throughput(bundle: Path, data: Path, texts: list[str], rounds: int) -> None:
    def from_file(output: Path) -> float:
        """From when its model is loaded, as the server's is."""
        marks: list[float] = []
        scoring.score(
            data, bundle, output=output, on_progress=lambda *_: marks.append(time.perf_counter())
        )
        return time.perf_counter() - marks[0]

    def ask(connection: Connection, at: int) -> None:
        answers[at] = post(connection, request(texts[at]))[1]["results"][0]

    answers: dict[int, dict] = {}
    with server(bundle) as connect, tempfile.TemporaryDirectory() as folder:
        in_parallel(connect, range(2 * CLIENTS), ask, CLIENTS)
        for _ in range(rounds):
            seconds = from_file(output := Path(folder, "results.jsonl"))
            clock, own = time.perf_counter(), time.process_time()
            in_parallel(connect, range(len(texts)), ask, CLIENTS)
            served, own = time.perf_counter() - clock, time.process_time() - own
            print(
                f"{len(texts) / seconds:.1f} rows/s from the file, {len(texts) / served:.1f} to "
                f"{CLIENTS} clients: {seconds / served:.0%}. The clients took {own / served:.1%} "
                f"of a core, {1000 * own / len(texts):.2f} ms a request.",
                flush=True,
            )
        pairs = [(json.loads(x), answers[at]) for at, x in enumerate(output.open())]
        counted = metrics(connect)
    batch = counted["edgeuq_batch_rows_sum"] / counted["edgeuq_batch_rows_count"]
    same = sum(a["prediction"] == b["prediction"] for a, b in pairs)
    gap = max(abs(a["confidence"] - b["confidence"]) for a, b in pairs)
    print(f"{batch:.1f} rows a batch. {same} equal predictions; confidence within {gap:.1e}.")


def soak(requests: int) -> None:
    """One request in ten is bad. The folder changes every 1,000, and breaks every 3,000."""
    rng, folder = np.random.default_rng(0), Path(tempfile.mkdtemp())
    versions, expected, rows = [], {}, rng.normal(size=(500, 4))
    for number in range(2):
        table = rng.normal(size=(500, 4))
        data = table, 50 + 4 * table[:, 0] + (1 + number) * rng.normal(size=500)
        versions.append(folder / f"{number}.edgeuq")
        calibrate(data, TINY, method="softmax", output=versions[-1])
        model = edgeuq.load(versions[-1])
        expected[model.version] = model.score(rows, coverage=0.9).upper
    live = Path(shutil.copytree(versions[0], folder / "live.edgeuq"))
    bad = [b"{", request([1, 2]), request([1, 2, None, 4]), request("a text"), b'{"inputs": []}']
    outcomes: list[str] = []
    memory: dict[int, float] = {}

    def ask(connection: Connection, at: int) -> None:
        if at % 3000 == 2000:
            (live / "encoder.onnx").write_bytes(b"broken")
        elif at % 1000 == 0:
            shutil.copytree(versions[at % 3000 // 1000], live, dirs_exist_ok=True)
        if (at + 1) % (requests // 10) == 0:
            memory[at + 1] = metrics(connect)["process_resident_memory_bytes"] / 2**20
        if at % 10 == 5:
            status = post(connection, bad[at // 10 % len(bad)])[0]
            outcomes.append("bad, and refused" if status == 400 else f"bad, with status {status}")
            return
        status, answer, version = post(connection, request(rows[at % len(rows)].tolist()))
        right = expected[version][at % len(rows)] if status == 200 else None
        is_right = right is not None and abs(answer["results"][0]["upper"] - right) < 1e-3
        outcomes.append("right" if is_right else f"WRONG, with status {status}")

    with server(live, "--coverage", "0.9", "--threads", "1") as connect:
        in_parallel(connect, range(requests), ask, CLIENTS)
        counted = metrics(connect)
    shutil.rmtree(folder)
    print(f"{requests:,} requests: {dict(Counter(outcomes))}")
    print({name: value for name, value in counted.items() if "reloads_total" in name})
    print(f"Open files at the end: {counted['process_open_fds']:.0f}")
    print("MiB after", ", ".join(f"{at:,}: {size:.1f}" for at, size in sorted(memory.items())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["latency", "throughput", "soak"])
    parser.add_argument("bundle", type=Path, nargs="?")
    parser.add_argument("data", type=Path, nargs="?", help="a CSV file with a text column")
    parser.add_argument("--rounds", type=int, default=2, help="of the throughput")
    parser.add_argument("--requests", type=int, default=100_000, help="of the soak")
    given = parser.parse_args()
    warnings.simplefilter("ignore", edgeuq.EdgeuqWarning)
    if given.what == "soak":
        return soak(given.requests)
    texts = [row["text"] for row in csv.DictReader(given.data.open())]
    if given.what == "latency":
        return latency(given.bundle, texts)
    return throughput(given.bundle, given.data, texts, given.rounds)


if __name__ == "__main__":
    main()
