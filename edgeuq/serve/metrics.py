"""What `/metrics` tells Prometheus."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from edgeuq.arrays import Array
from edgeuq.monitor.watch import Watch
from edgeuq.serve.recorder import Recorder
from edgeuq.uncertainty.limits import REASONS

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 1024)


class ServerMetrics(Collector):
    def __init__(
        self,
        watch: Callable[[], Watch | None],
        is_stale: Callable[[], bool],
        recorder: Recorder | None,
    ) -> None:
        self._watch, self._recorder = watch, recorder
        self._registry = own = CollectorRegistry()
        self._requests = Counter(
            "edgeuq_requests", "Requests to score, by their status.", ["status"], registry=own
        )
        self._seconds = Histogram(
            "edgeuq_request_seconds",
            "From a request's headers to its results.",
            buckets=_SECONDS,
            registry=own,
        )
        self._batches = Histogram(
            "edgeuq_batch_rows", "Rows that were scored together.", buckets=_ROWS, registry=own
        )
        self._rows = Counter("edgeuq_rows", "Rows that were scored.", registry=own)
        self._deferred = Counter(
            "edgeuq_deferred_rows", "Rows that were deferred, by reason.", ["reason"], registry=own
        )
        self._reloads = Counter(
            "edgeuq_reloads", "Changes of the bundle, by outcome.", ["outcome"], registry=own
        )
        self.queue = Gauge("edgeuq_queue_requests", "Requests not yet answered.", registry=own)
        Gauge(
            "edgeuq_bundle_stale", "1 while the folder holds what cannot be served.", registry=own
        ).set_function(is_stale)
        # A series that appears only with its first event would hide that event from `rate`.
        for reason in filter(None, REASONS):
            self._deferred.labels(reason)
        for status in (200, 400, 401, 403, 404, 408, 413, 415, 429, 500):
            self._requests.labels(status)
        for outcome in ("loaded", "failed"):
            self._reloads.labels(outcome)
        ProcessCollector(registry=own)
        own.register(self)

    def count_request(self, status: int, seconds: float) -> None:
        self._requests.labels(status).inc()
        if status == 200:  # refusals are quick, and would flatter the latency
            self._seconds.observe(seconds)

    def count_batch(self, fields: Mapping[str, Array]) -> None:
        self._batches.observe(rows := len(fields["prediction"]))
        self._rows.inc(rows)
        for reason in filter(None, fields.get("defer_reason", ())):
            self._deferred.labels(reason).inc()

    def count_reload(self, outcome: str) -> None:
        self._reloads.labels(outcome).inc()

    def collect(self) -> Iterator[Metric]:
        if own := self._recorder:
            yield GaugeMetricFamily("edgeuq_log_failing", "1 while writes fail.", bool(own.error))
            yield CounterMetricFamily("edgeuq_log_lost_rows", "Rows not logged.", own.lost)
        watch = self._watch()
        yield GaugeMetricFamily(
            "edgeuq_monitor_watching", "1 where the bundle has a reference.", watch is not None
        )
        if watch is None:
            return
        yield CounterMetricFamily(
            "edgeuq_monitor_rows", "Rows compared with this reference.", watch.seen.watched
        )
        alarms = CounterMetricFamily("edgeuq_monitor_alarms", "Changes found.", labels=["what"])
        active = GaugeMetricFamily("edgeuq_monitor_alarm", "1 while one goes on.", labels=["what"])
        evidence = GaugeMetricFamily(
            "edgeuq_monitor_evidence", "The share of what an alarm takes.", labels=["what"]
        )
        for what, status in watch.status().items():
            alarms.add_metric([what], status.alarms)
            active.add_metric([what], status.is_alarming)
            evidence.add_metric([what], status.evidence)
        yield from (alarms, active, evidence)

    def text(self) -> bytes:
        return generate_latest(self._registry)
