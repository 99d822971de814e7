"""What Prometheus reads. No label holds a stream's name, so the series are the same few whatever is sent."""

from collections.abc import Sequence
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from staysharp.apps.serve.worker import Json
from staysharp.monitor.health import AlertKind


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        own: Json = {"namespace": "staysharp", "registry": registry}
        self.requests = Counter("requests", "Requests about a stream.", ["route", "status"], **own)
        self.latency = Histogram("predict_seconds", "From a frame's upload to its answer.", **own)
        self.adapted = Counter("adapted_answers", "Answers that were not the frozen model's.", **own)
        self.queued = Gauge("queued_requests", "Requests in service.", **own)
        self._streams = Gauge("streams", "Streams in memory.", **own)
        self._observed = Gauge("observed_ratio", "The share of their frames that learning has seen.", **own)
        self._alerts = Gauge("alerts", "Streams with an alert.", ["kind"], **own)
        self._unsaved = Gauge("state_errors", "Streams whose state cannot be loaded or saved.", **own)
        self._down = Gauge("workers_down", "Workers that do not answer.", **own)

    def text(self, streams: Sequence[Json], down: int) -> bytes:
        frames, observed = (sum(each[count] for each in streams) for count in ("frames", "observed"))
        self._streams.set(len(streams))
        self._observed.set(observed / frames if frames else 1)
        self._unsaved.set(sum(each["state_error"] is not None for each in streams))
        self._down.set(down)
        kinds = [{alert["kind"] for alert in each["alerts"]} for each in streams]
        for kind in get_args(AlertKind):
            self._alerts.labels(kind).set(sum(kind in each for each in kinds))
        return generate_latest(self._registry)
