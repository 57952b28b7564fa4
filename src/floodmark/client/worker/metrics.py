"""A worker's Prometheus metrics. They are read from its state when asked for, and cost no more."""

import itertools
import time
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from floodmark.client.worker.dispatch import DURATION_BOUNDS_S
from floodmark.client.worker.lifecycle import Lifecycle

_PREFIX = "floodmark_worker_"


class WorkerMetrics(Collector):
    def __init__(self, lifecycle: Callable[[], Lifecycle]) -> None:
        self._lifecycle = lifecycle
        self.registry = CollectorRegistry()
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        lifecycle = self._lifecycle()
        group = lifecycle.options.group
        dispatcher, schedule = lifecycle.dispatcher, lifecycle.dispatcher.schedule
        with dispatcher.lock:
            counts, durations = dict(dispatcher.counts), list(dispatcher.durations)
            seconds, running = dispatcher.seconds, len(schedule.running)
            oldest = next(iter(schedule.running.values()), None)
            messages, size = schedule.buffered()
            held = list(schedule.assignments.values())
        health = lifecycle.health()
        assigned = lifecycle.poller.times_assigned if lifecycle.poller else 0
        failed_commits = lifecycle.poller.commit_failures if lifecycle.poller else 0
        lost_locks = lifecycle.poller.lost_locks if lifecycle.poller else 0
        parked = sum(each.parked_count for each in held)
        paused = sum(not each.is_fetching for each in held)
        longest = 0 if oldest is None else time.monotonic() - oldest
        resets = lifecycle.cluster.resets if lifecycle.cluster else 0

        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, meaning, value in (
            (gauge, "healthy", "1 while running with no problem.", health.ok),
            (gauge, "running_handlers", "Handlers under way.", running),
            (gauge, "longest_handler_seconds", "The age of the oldest of them.", longest),
            (gauge, "buffered_messages", "Messages read and not finished.", messages),
            (gauge, "buffered_bytes", "Their size.", size),
            (gauge, "partitions", "Partitions owned.", len(health.partitions)),
            (gauge, "paused_partitions", "Those that are not being read.", paused),
            (gauge, "breaker_open", "1 while paused by failures.", schedule.permits is not None),
            (gauge, "parked_messages", "Dead letters that hold a key back.", parked),
            (counter, "retries", "Attempts that failed and will be repeated.", counts["retried"]),
            (counter, "assignments", "Times partitions were gained.", assigned),
            (counter, "commit_failures", "Commits that failed.", failed_commits),
            (counter, "lost_locks", "Jobs of a queue whose locks were lost.", lost_locks),
            (counter, "offset_resets", "Times that an offset had left the log.", resets),
        ):
            family = kind(_PREFIX + name, meaning, labels=["group"])
            family.add_metric([group], float(value))
            yield family

        del counts["retried"]
        counts["handled"] = max(0, sum(durations) - counts["duplicate"])
        finished = counter(f"{_PREFIX}messages", "Messages finished.", labels=["group", "outcome"])
        for outcome, count in counts.items():
            finished.add_metric([group, outcome], count)
        yield finished

        times = HistogramMetricFamily(
            f"{_PREFIX}handler_seconds", "The time of an attempt that succeeded.", labels=["group"]
        )
        bounds = [*map(str, DURATION_BOUNDS_S), "+Inf"]
        buckets = list(zip(bounds, itertools.accumulate(durations), strict=True))
        times.add_metric([group], buckets, seconds)
        yield times

        labels = ["group", "topic", "partition"]
        meaning = "Offsets from the commit point to the end, or a queue's unfinished jobs."
        lag = gauge(f"{_PREFIX}lag", meaning, labels=labels)
        for (topic, partition), behind in lifecycle.lags().items():
            lag.add_metric([group, topic, str(partition)], behind)
        yield lag
