import threading

import pytest
import uvicorn

from edgeuq.serve import batcher, serve, service
from tests.deployed import deploy
from tests.serve.client import Client, wait_for


@pytest.fixture
def deployed(tmp_path_factory):
    return lambda name="classes": deploy(name, tmp_path_factory)


@pytest.fixture
def serving(monkeypatch):
    """Starts `serve` in a thread, on a free port of this machine, and stops it after the test."""
    servers, threads = [], []

    class Stoppable(uvicorn.Server):
        def run(self, sockets):
            servers.append(self)
            super().run(sockets)

    def start(bundle, **options):
        messages, started = [], len(servers)
        options |= {"port": 0, "on_message": messages.append}
        threads.append(threading.Thread(target=serve, args=(bundle,), kwargs=options, daemon=True))
        threads[-1].start()
        wait_for(lambda: len(servers) > started or not threads[-1].is_alive())
        return Client(messages[-1], messages)

    monkeypatch.delenv("EDGEUQ_API_KEY", raising=False)
    monkeypatch.setattr(uvicorn, "Server", Stoppable)
    monkeypatch.setattr(service, "_LOOK_SECONDS", 0.05)
    yield start
    for server in servers:
        server.should_exit = True
    for thread in threads:
        thread.join()


@pytest.fixture
def gate(monkeypatch, serving):
    """Holds the scoring thread at each batch until it is set. `sizes` has the batches' rows."""
    opened, score_part = threading.Event(), batcher.score_part
    opened.sizes = []

    def held(plan, rows, skips):
        opened.sizes.append(len(rows))
        opened.wait()
        return score_part(plan, rows, skips)

    monkeypatch.setattr(batcher, "score_part", held)
    yield opened
    opened.set()
