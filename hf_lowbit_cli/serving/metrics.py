"""What `/metrics` tells Prometheus."""

from typing import TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

Metric = TypeVar("Metric", Counter, Gauge, Histogram)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = self._new(Counter, "requests", "Requests; 499 if the client left", "route", "status")
        self.prompt_tokens = self._new(Counter, "prompt_tokens", "Tokens of prompts")
        self.cached_tokens = self._new(Counter, "cached_tokens", "Tokens of prompts that were found in the cache")
        self.generated_tokens = self._new(Counter, "generated_tokens", "Tokens of answers")
        self.running = self._new(Gauge, "running_answers", "Answers in the batch")
        self.waiting = self._new(Gauge, "waiting_answers", "Answers that wait for a row of the batch")
        self.cache_bytes = self._new(Gauge, "prefix_cache_bytes", "Size of the prefix cache")
        self.first_token = self._new(Histogram, "time_to_first_token_seconds", "From queueing to the first token")

    def _new(self, kind: type[Metric], name: str, meaning: str, *labels: str) -> Metric:
        return kind(name, meaning, labels, namespace="hf_lowbit", registry=self.registry)
