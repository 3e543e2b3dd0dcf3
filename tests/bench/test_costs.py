"""Latency, memory and the placement of nodes. Time here comes from a clock that the test sets."""

import dataclasses
import sys

import numpy as np
import pytest

from edgeuq import EdgeuqWarning
from edgeuq.bench.datasets import generate_dataset
from edgeuq.bench.footprint import Workload, measure_footprint
from edgeuq.bench.latency import measure_latency
from edgeuq.bench.placement import heavy_nodes_on_cpu
from edgeuq.bundle import open_bundle
from edgeuq.runtime.loader import LoadOptions, open_engine
from edgeuq.runtime.plan import make_plan
from edgeuq.uncertainty.options import ScoreOptions
from edgeuq.uncertainty.samplers import Sampling


@pytest.fixture
def engine(workshop):
    return open_engine(open_bundle(workshop.bundle("m.edgeuq")), LoadOptions("cpu"))


@pytest.fixture
def rows(engine):
    return generate_dataset(engine.bundle.manifest).take(np.arange(50))


def timed(engine, rows, slowdown):
    """Preprocessing takes 1 ms, the encoder 8, and a head 1 for softmax and 6 for mc."""
    now, calls = 0.0, 0

    def charging(function, cost):
        def charged(*arguments):
            nonlocal now, calls
            calls += 1
            now += cost(*arguments) / 1000 * slowdown(calls)
            return function(*arguments)

        return charged

    engine.prepare = charging(engine.prepare, lambda rows: 1)
    engine.encode = charging(engine.encode, lambda feed: 8)
    engine.sample = charging(engine.sample, lambda _, m, *rest: 6 if m.runs[0].draws > 1 else 1)
    requests = [make_plan(engine, ScoreOptions(Sampling(method))) for method in ("softmax", "mc")]
    return measure_latency(requests, rows, lambda: now)


def test_time_goes_to_the_right_part_and_warm_up_is_left_out(engine, rows):
    softmax, mc = timed(engine, rows, lambda calls: 9 if calls < 30 else 1)
    assert (softmax.p50_ms, softmax.mean_ms, mc.p99_ms) == pytest.approx((10, 10, 15))
    assert (mc.preprocess_ms, mc.encoder_ms, mc.head_ms) == pytest.approx((1, 8, 6))
    assert softmax.rows_per_second == pytest.approx(50 / 0.010)


def test_drift_cancels_in_the_relative_cost(engine, rows):
    softmax, mc = timed(engine, rows, lambda calls: 1 + calls / 300)
    assert softmax.p99_ms > 1.5 * softmax.p50_ms
    assert mc.relative_cost.value == pytest.approx(1.5, rel=0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_leaves_out_what_this_process_holds(engine, rows):
    ballast = np.ones(300_000_000, np.uint8)
    job = Workload(engine.bundle.folder, LoadOptions("cpu"), Sampling(), rows)
    assert 10_000_000 < measure_footprint(job).peak_memory_bytes < ballast.nbytes
    with pytest.warns(EdgeuqWarning, match=r"Leaving out the load time.*does not exist"):
        assert measure_footprint(dataclasses.replace(job, bundle=job.bundle / "gone")) is None


def test_a_real_profile_shows_each_heavy_node_once_and_no_light_one(engine, rows):
    samplings = [Sampling("softmax"), Sampling("mc")]
    assert heavy_nodes_on_cpu(engine, samplings, rows.inputs[:1]) == {"MatMul": 2}
