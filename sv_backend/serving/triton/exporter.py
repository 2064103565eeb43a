"""Copies our metrics to Triton's endpoint, a few times a second: each is an IPC round trip."""

import ctypes
import logging
import threading
from typing import Any

import triton_python_backend_utils as pb_utils

from sv_backend.serving.metrics import BUCKETS, FAMILIES, Metrics, Series

log = logging.getLogger(__name__)

_INTERVAL = 0.25


def _leak(handle: Any) -> Any:
    """Keeps it alive: deleting a metric that a reloaded model shares corrupts the server's heap."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(handle))
    return handle


class MetricsExporter:
    def __init__(self, metrics: Metrics, model: str) -> None:
        self._metrics = metrics
        self._model = model
        self._handles: dict[Series, Any] = {}
        self._sent: dict[Series, float] = {}
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        try:
            self._families = {
                name: _leak(
                    pb_utils.MetricFamily(
                        name=name,
                        description=family.description,
                        kind=getattr(pb_utils.MetricFamily, family.kind.upper()),
                    )
                )
                for name, family in FAMILIES.items()
            }
        except pb_utils.TritonModelException as error:  # a server built without metrics
            log.warning("Metrics are off: %s", error)
        else:
            self._export()
            self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        while not self._closed.wait(_INTERVAL):
            self._export()

    def _export(self) -> None:
        for series, value in self._metrics.read().items():
            handle, sent = self._handle(series), self._sent.get(series)
            if FAMILIES[series[0]].kind == "gauge" and value != sent:
                handle.set(value)
            elif FAMILIES[series[0]].kind == "counter" and value > (sent or 0):
                handle.increment(value - (sent or 0))
            else:
                continue
            self._sent[series] = value
        observations = self._metrics.observations
        for _ in range(len(observations)):
            name, seconds = observations.popleft()
            self._handle((name, None)).observe(seconds)

    def _handle(self, series: Series) -> Any:
        if series not in self._handles:
            name, value = series
            family = FAMILIES[name]
            labels = {"model": self._model, **({family.label: value} if family.label else {})}
            options = {"buckets": BUCKETS} if family.kind == "histogram" else {}
            self._handles[series] = _leak(self._families[name].Metric(labels=labels, **options))
        return self._handles[series]
