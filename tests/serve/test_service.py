"""Batches, limits, reloads, the token, the metrics, and how the server starts and ends."""

import inspect
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import edgeuq
from edgeuq import OptionError
from edgeuq.calibration import calibrate
from edgeuq.cli import main
from edgeuq.serve import admission, serve
from edgeuq.serve.server import allowed_address
from tests.deployed import classes, foreign
from tests.serve.client import Client, nearly, wait_for
from tests.stored_bundles import RELEASED, TEXT, overwrite, truncate

pytestmark = pytest.mark.filterwarnings("ignore:.*is weaker than")
ROW = [0.5, 1.0, -1.0, 0.0]


def behind_one(client, gate, bodies):
    """The answers to requests that all arrive while the first is being scored."""
    with ThreadPoolExecutor(len(bodies)) as pool:
        try:
            answers = [pool.submit(client.ask, "/predict", bodies[0])]
            wait_for(lambda: gate.sizes)
            answers += [pool.submit(client.ask, "/predict", body) for body in bodies[1:]]
            wait_for(lambda: client.metric("queue_requests") == len(bodies))
        finally:
            gate.set()
        return [each.result() for each in answers]


def test_a_lone_request_goes_at_once_and_the_waiting_go_together(serving, gate):
    requests = [["good"], ["a fine film", "bad"], ["dull", 7], ["long " * 99], ["not good"]]
    answers = behind_one(serving(TEXT), gate, [{"inputs": each} for each in requests])
    assert gate.sizes == [1, 4]
    assert answers.pop(2)[1]["row"] == 2 and requests.pop(2)
    assert ["warnings" in answer for _, answer in answers] == [False, False, True, False]
    with pytest.warns(edgeuq.EdgeuqWarning):
        expected = [edgeuq.load(TEXT).score(each).records() for each in requests]
    assert [answer["results"] for _, answer in answers] == nearly(expected)


@pytest.mark.parametrize("connection", [b"keep-alive", b"close"])
def test_a_response_arrives_in_one_piece(serving, connection):
    client = serving(TEXT)
    with closing(client.connect()) as opened:
        opened.connect()
        opened.sock.sendall(
            b"GET /health HTTP/1.1\r\nhost: localhost\r\nconnection: %s\r\n\r\n" % connection
        )
        body = opened.sock.recv(4096).partition(b"\r\n\r\n")[2]
    assert json.loads(body) == client.ask("/health")[1]


def test_a_row_that_fails_within_a_batch_harms_no_other(serving, gate):
    bundle, picture = RELEASED / "image-fp16.edgeuq", (RELEASED / "image.png").read_bytes()
    answers = behind_one(serving(bundle), gate, [picture, picture, picture[:200], picture])
    assert gate.sizes[:2] == [1, 3] and [status for status, _ in answers] == [200, 200, 400, 200]
    assert answers[0] == answers[1] == answers[3] and answers[2][1]["row"] == 1


@pytest.mark.parametrize(
    ("limit", "size"), [("REQUESTS", 1), ("PARSED_BYTES", 3000), ("BYTES", 100)]
)
def test_a_full_queue_refuses_at_once(serving, gate, deployed, monkeypatch, limit, size):
    monkeypatch.setattr(admission, f"QUEUE_{limit}", size)
    client = serving(deployed().bundle)
    with ThreadPoolExecutor(1) as pool:
        try:
            first = pool.submit(client.results, [ROW, ROW])
            wait_for(lambda: gate.sizes)
            status, answer = client.predict([ROW, ROW])
            assert client.ask("/health")[0] == 200
        finally:
            gate.set()
    assert (
        status == 429
        and f"holds {size:,} {limit.lower().removeprefix('parsed_')}" in answer["error"]
    )
    assert first.result() == client.results([ROW, ROW])


def test_too_much_is_refused_before_it_is_read(serving, deployed, monkeypatch):
    client = serving(deployed().bundle)
    assert client.ask("/predict", b"", content_length=str(admission.MOST_BYTES + 1))[0] == 413
    assert len(client.results([ROW] * 1024)) == 1024 and client.predict([ROW] * 1025)[0] == 413
    assert client.predict([{f"{n}-{m}": 0 for m in range(5)} for n in range(1024)])[0] == 413
    monkeypatch.setattr(admission, "MOST_BYTES", 1000)
    assert client.ask("/predict", iter([b" " * 600] * 2))[0] == 413
    assert client.ask("/predict", iter([b'{"inputs": ', b"[[1, 2, 3, 4]]}"]))[0] == 200
    monkeypatch.setattr(admission, "BODY_SECONDS", 0.01)
    assert client.ask("/predict", b"{", content_length="50")[0] == 408
    assert client.metric("queue_requests") == 0


def test_a_changed_bundle_is_taken_up_and_a_broken_one_is_not(serving, deployed, copy_of, tmp_path):
    bundle, other = copy_of(deployed().bundle), tmp_path / "other.edgeuq"
    calibrate(classes(300, 3), bundle, method="softmax", output=other)
    old, new = (edgeuq.load(b).score([ROW], coverage=0.9).records() for b in (bundle, other))
    client, stopping, seen = serving(bundle, coverage=0.9), threading.Event(), []

    def keep_asking():
        while not stopping.wait(0.005):
            seen.append(client.results([ROW]))

    def change(action, status, expected):
        action()
        wait_for(lambda: client.ask("/health")[1]["status"] == status)
        wait_for(lambda: client.results([ROW]) == nearly(expected))

    with ThreadPoolExecutor(1) as pool:
        asking_on = pool.submit(keep_asking)
        try:
            change(lambda: truncate(bundle), "stale", old)
            assert "Still serving" in client.messages[-1] and client.metric("bundle_stale") == 1
            assert "manifest.json" in client.ask("/info")[1]["reload_error"]
            change(lambda: overwrite(bundle, other), "ok", new)
            change(lambda: shutil.rmtree(bundle), "stale", new)
            change(lambda: shutil.copytree(deployed().bundle, bundle), "ok", old)
            # Too few rows for the coverage that is being served.
            with pytest.warns(edgeuq.EdgeuqWarning):
                change(lambda: calibrate(classes(5, 4), bundle, force=True), "stale", old)
        finally:
            stopping.set()
        asking_on.result()
    assert old != nearly(new) and all(each in (nearly(old), nearly(new)) for each in seen)
    assert client.metric("reloads_total", outcome="loaded") == 2


def test_the_metrics_count_deferrals_and_show_an_alarm(serving, deployed):
    client = serving(deployed().bundle, max_error=0.15, max_novelty=0.98)
    results = client.results(classes(500, 5)[0].tolist())
    assert client.metric("monitor_alarm", what="novelty") == 0 and client.predict([[1]])[0] == 400
    results += client.results(foreign(classes(30, 6)[0]).tolist())
    assert client.metric("monitor_alarm", what="novelty") == 1
    assert client.metric("monitor_alarms_total", what="confidence") == 0
    for reason in ("novel", "uncertain"):
        count = sum(each["defer_reason"] == reason for each in results)
        assert client.metric("deferred_rows_total", reason=reason) == count > 0
    assert client.metric("rows_total") == client.metric("monitor_rows_total") == 530
    assert client.metric("request_seconds_count") == client.metric("requests_total", status="200")
    assert client.metric("requests_total", status="400") == 1
    info = client.ask("/info")[1]
    assert info["labels"] == list("abc") and info["fields"] == list(results[0])[1:]
    alarm = info["monitor"]["alarms"][0]
    assert f"Alarm at row {alarm['row']}. {alarm['message']}" in client.messages


def test_a_bundle_without_a_reference_is_served_unwatched(serving):
    client = serving(TEXT)
    assert "not monitored" in client.messages[0] and client.metric("monitor_watching") == 0
    assert "edgeuq calibrate" in client.ask("/info")[1]["monitor"]["reason"]


def test_a_token_guards_all_but_health(serving, deployed, monkeypatch):
    monkeypatch.setenv("EDGEUQ_API_KEY", "sesame")
    client = serving(deployed().bundle)
    guarded = dict.fromkeys(["/info", "/metrics", "/v2", "/v2/models/classes"])
    guarded |= {"/predict": {"inputs": [ROW]}, "/v2/models/classes/infer": {}}
    for path, body in guarded.items():
        for wrong in ("", "sesame", "Bearer", "Bearer sesam", "Basic sesame", "Bearer \xe9"):
            assert client.ask(path, body, authorization=wrong)[0] == 401
        assert client.ask(path, body, authorization="Bearer sesame")[0] == (
            400 if body == {} else 200
        )
    assert {client.ask(path)[0] for path in ("/health", "/v2/health/live")} == {200}


def test_it_listens_beyond_this_machine_only_when_told_how(run_cli, monkeypatch):
    """No socket is opened here."""
    monkeypatch.setattr(socket, "socket", None)
    monkeypatch.setenv("EDGEUQ_API_KEY", " ")
    flags = {each.name: each.default for each in main.commands["serve"].params}
    keywords = {name: each.default for name, each in inspect.signature(serve).parameters.items()}
    assert {(each["host"], each["port"]) for each in (flags, keywords)} == {("127.0.0.1", 8000)}
    for host in ("0.0.0.0", "::", "0"):
        done = run_cli("serve", "-b", TEXT, "--host", host, "--port", 0)
        assert (
            done.exit_code == 1 and "EDGEUQ_API_KEY" in done.stderr and "--no-auth" in done.stderr
        )
    for key, no_auth in (("sesame", False), ("", True)):
        assert allowed_address("0.0.0.0", 0, key, no_auth)[-1] == ("0.0.0.0", 0)
    assert allowed_address("::1", 0, "", False)[-1][0] == "::1"
    with pytest.raises(OptionError, match="Drop one"):
        allowed_address("127.0.0.1", 0, "sesame", True)


def test_it_fails_before_it_listens(run_cli, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as own:
        assert (
            "Cannot listen" in run_cli("serve", "-b", TEXT, "--port", own.getsockname()[1]).stderr
        )
    done = run_cli("serve", "-b", TEXT, "--port", 0, "--method", "mc", "--k", 3, "--coverage", 0.9)
    assert done.exit_code == 1 and "not calibrated" in done.stderr
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert 'pip install ".[serve]"' in run_cli("serve", "-b", TEXT, "--port", 0).stderr


def test_sigterm_finishes_what_is_in_flight(deployed, run_cli):
    flags = ["-b", str(deployed().bundle), "--max-miss", "b=0.1", "--top-classes", "1"]
    command = [sys.executable, "-m", "edgeuq", "serve", "--port", "0", *flags]
    body, environment = json.dumps({"inputs": [ROW]}).encode(), os.environ | {"EDGEUQ_API_KEY": ""}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            client = Client(server.stderr.readline())
            with closing(client.connect()) as slow, closing(client.connect()) as idle:
                idle.connect()
                slow.request("POST", "/predict", body[:5], {"content-length": len(body)})
                wait_for(lambda: client.metric("queue_requests") == 1)
                server.send_signal(signal.SIGTERM)
                assert idle.sock.recv(1) == b""  # so it has begun to shut down
                slow.send(body[5:])
                answer = json.load(slow.getresponse())
            assert (server.wait(), server.stderr.read()) == (0, "")
        finally:
            server.kill()
    scored = run_cli("score", *flags, input="p,q,r,s\n" + ",".join(map(str, ROW)))
    assert answer == {"results": [json.loads(scored.stdout)]}
