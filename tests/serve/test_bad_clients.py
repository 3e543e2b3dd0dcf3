"""Clients that are foreign, greedy, stalled or deaf, beside one that is not."""

import io
import json
import socket
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from PIL import Image

import edgeuq
from edgeuq import OptionError
from edgeuq.monitor.watch import Watch
from edgeuq.serve import admission, connections, costs, replies, serve
from edgeuq.tables import ReadOptions
from tests.serve.client import nearly, wait_for
from tests.stored_bundles import RELEASED, TEXT, truncate

ROW = [0.5, 1.0, -1.0, 0.0]
POST = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"


@pytest.fixture
def sending(serving):
    """Opens a connection, sends some bytes, and leaves it at that."""
    with ExitStack() as stack:

        def send(client, content):
            opened = stack.enter_context(socket.socket())
            opened.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            opened.settimeout(60)
            opened.connect(("127.0.0.1", int(client.address.partition(":")[2])))
            opened.sendall(content)
            return opened

        yield send


def all_received(opened):
    received = b""
    with suppress(ConnectionError):
        while piece := opened.recv(2**16):
            received += piece
    return received


def test_without_a_token_only_own_hosts_and_origins_are_served(serving, monkeypatch):
    client = serving(TEXT, allow_host="Proxy.example")
    for own in ("localhost:9", "127.0.0.1", "[::1]:80", "proxy.example:443"):
        assert client.ask("/info", host=own, origin=f"https://{own}")[0] == 200
    for foreign in ("page.example", "localhost.page.example", "127.0.0.1.example", "[", "null"):
        for header in ({"host": foreign}, {"origin": f"http://{foreign}"}, {"origin": foreign}):
            status, answer = client.ask("/predict", {"inputs": ["fine"]}, **header)
            assert status == client.ask("/health", **header)[0] == 403
            assert "allow_host" in answer["error"]
    assert client.metric("rows_total") == client.metric("requests_total", status="429") == 0
    monkeypatch.setenv("EDGEUQ_API_KEY", "sesame")
    anywhere = {"host": "a.example", "origin": "http://b.example", "authorization": "Bearer sesame"}
    assert serving(TEXT).ask("/info", **anywhere)[0] == 200
    with pytest.raises(OptionError, match="one host's name"):
        serve(TEXT, port=0, allow_host="https://proxy.example")


def test_limits_are_on_what_a_request_decodes_to(serving, deployed, monkeypatch):
    status, answer = serving(deployed().bundle).ask("/predict", b'{"inputs": [' + b"[]," * 10**6)
    assert status == 413 and "so many values" in answer["error"]
    texts = serving(TEXT)
    assert texts.predict(["\xe9" * 2**16])[0] == 200
    assert "Row 2 has 131,074 bytes" in texts.predict(["a", "\xe9" * (2**16 + 1)])[1]["error"]
    pictures = serving(RELEASED / "image-fp16.edgeuq")
    Image.new("1", (3000, 3000)).save(stream := io.BytesIO(), "PNG")
    status, answer = pictures.ask("/predict", stream.getvalue())
    assert status == 413 and "9,000,000 pixels" in answer["error"]
    monkeypatch.setattr(costs, "MOST_IN_ALL", 15_000)
    frame = np.zeros((100, 100), int).tolist()
    assert [pictures.predict([frame] * count)[0] for count in (1, 2)] == [200, 413]
    monkeypatch.setattr(admission, "MOST_ANSWER_BYTES", 10_000)
    assert "An answer may hold" in texts.predict(["a"] * 100)[1]["error"]


def test_a_client_that_sends_all_before_it_reads_gets_its_413(serving):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="413") as refused:
        opener.open(f"http://{serving(TEXT).address}/predict", bytes(2 * admission.MOST_BYTES))
    with refused.value as answer:
        assert "may hold" in json.load(answer)["error"]


@pytest.mark.filterwarnings("ignore:.*texts were cut")
def test_a_small_request_overtakes_a_large_one_that_is_answered_whole(serving, gate, monkeypatch):
    monkeypatch.setattr(replies, "_PIECE_BYTES", 5000)
    client, texts = serving(TEXT, reading=ReadOptions(on_error="skip")), ["fine", "dull"] * 200
    texts[7], texts[300] = "long " * 99, None
    with ThreadPoolExecutor(2) as pool:
        large = pool.submit(client.predict, texts)
        wait_for(lambda: gate.sizes)
        small = pool.submit(client.results, ["good"])
        wait_for(lambda: client.metric("queue_requests") == 2)
        gate.set()
    assert gate.sizes[1] == 1 and max(gate.sizes) == 128 and len(small.result()) == 1
    answer, expected = large.result()[1], edgeuq.load(TEXT).score(texts, on_error="skip").records()
    assert answer["results"] == nearly(expected) and "1 of 399" in answer["warnings"][0]


def test_stalled_uploads_give_way(serving, deployed, sending, monkeypatch):
    monkeypatch.setattr(admission, "QUEUE_BYTES", 20_000)
    monkeypatch.setattr(admission, "QUEUE_REQUESTS", 2)
    client = serving(deployed().bundle)
    for _ in range(4):
        sending(client, POST % 2**24 + b"{")
    nearly_whole = sending(client, POST % 20_000 + b" " * 19_990)
    wait_for(lambda: client.metric("queue_requests") == 5)
    assert len(client.results([ROW])) == 1 and b" 429 " in nearly_whole.recv(4096)


def test_silent_connections_are_closed_and_the_oldest_makes_room(serving, sending, monkeypatch):
    monkeypatch.setattr(connections, "_MOST_CONNECTIONS", 8)
    client = serving(TEXT)
    silent = [sending(client, b"POST /predict HTTP/1.1\r\n" * (at % 2)) for at in range(20)]
    assert client.ask("/health")[0] == 200
    assert not any(map(all_received, silent[:10]))
    monkeypatch.setattr(connections, "CLIENT_SECONDS", 0)
    assert not all_received(sending(client, b"POST /pre"))


def test_a_client_that_does_not_read_loses_its_room(serving, sending, monkeypatch):
    monkeypatch.setattr(connections, "CLIENT_SECONDS", 2)
    client = serving(TEXT, reading=ReadOptions(keep=("id",)))
    body = json.dumps({"inputs": [{"text": "fine", "id": "x" * 12_000}] * 1000}).encode()
    deaf = sending(client, POST % len(body) + body)
    assert deaf.recv(12) == b"HTTP/1.1 200"
    wait_for(lambda: client.metric("queue_requests") == 0)
    assert len(all_received(deaf)) < len(body)


def test_reloads_go_on_after_the_monitor_fails(serving, deployed, copy_of, monkeypatch):
    monkeypatch.setattr(Watch, "observe_all", lambda *_: 1 / 0)
    client = serving(bundle := copy_of(deployed().bundle))
    client.results([ROW])
    wait_for(lambda: "ZeroDivisionError" in client.messages[-1])
    truncate(bundle)
    wait_for(lambda: client.ask("/health")[1]["status"] == "stale")
    assert len(client.results([ROW])) == 1
