"""A client of a server that a test started."""

import http.client
import json
import re
import time
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families


def wait_for(condition):
    for _ in range(12_000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("it never happened")


def nearly(value):
    """Another batch may change a result's last digits."""
    if isinstance(value, dict):
        return {name: nearly(each) for name, each in value.items()}
    if isinstance(value, list):
        return [nearly(each) for each in value]
    return pytest.approx(value, rel=1e-4, abs=1e-6) if isinstance(value, float) else value


class Client:
    def __init__(self, first_message, messages=()):
        self.address = re.search(r"at http://(127\.0\.0\.1:\d+)$", first_message.strip())[1]
        self.messages = messages

    def connect(self):
        return http.client.HTTPConnection(self.address)

    def ask(self, path, body=None, **headers):
        """The status, and the body as JSON where it is that."""
        content = json.dumps(body) if isinstance(body, dict) else body
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        with closing(self.connect()) as connection:
            connection.request("GET" if body is None else "POST", path, content, named)
            response = connection.getresponse()
            is_json = response.getheader("content-type") == "application/json"
            return response.status, json.load(response) if is_json else response.read()

    def predict(self, inputs, **more):
        return self.ask("/predict", {"inputs": inputs, **more})

    def results(self, inputs, **more):
        status, answer = self.predict(inputs, **more)
        assert status == 200, answer
        return answer["results"]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics")[1].decode())
        samples = (sample for family in families for sample in family.samples)
        return next(s.value for s in samples if (s.name, s.labels) == (f"edgeuq_{name}", labels))
