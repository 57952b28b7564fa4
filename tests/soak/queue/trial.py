"""The trial: `verify`'s queue and its faults, until so many jobs were acknowledged."""

import time
from collections.abc import Callable, Mapping

from floodmark.testing import Cluster
from floodmark.verify import Plan, QueueRun, Result
from floodmark.verify.chaos import BROKERS, Chaos

_TICK_S = 0.05
#: A cluster that acknowledges nothing for this long has failed the trial.
_STALL_S = 120


def run_trial(
    *,
    jobs: int,
    consumers: int,
    rate: int,
    seed: int,
    settings: Mapping[str, object],
    faults_min: int = 0,
    say: Callable[[str], None] = lambda text: None,
) -> tuple[Result, str]:
    """Returns the result and the brokers' logs. The load lasts for `faults_min` faults at least."""
    with Cluster(BROKERS, settings=settings) as cluster:
        plan = Plan(cluster.bootstrap_servers, rate=rate, partitions=1, consumers=consumers)
        with QueueRun(plan) as run:
            pace = _Pace(run, jobs, faults_min, say)
            try:
                Chaos(cluster, run, seed, pace.wait).strike_until_the_end()
            except (RuntimeError, OSError) as error:
                run.doubt(f"The cluster did not come through a fault: {error}")
            say("Finishing the queue.")
            result = run.finish()
    result.seed, result.topic_kept = seed, False
    result.broker_settings = {name: str(value) for name, value in settings.items()}
    assert result.findings.jobs
    if idle := result.findings.jobs.by_consumer.count(0):
        result.doubts.append(f"{idle} of the consumers got no job.")
    return result, cluster.logs()


class _Pace:
    def __init__(self, run: QueueRun, jobs: int, faults_min: int, say: Callable[[str], None]):
        self._run, self._jobs, self._faults_min, self._say = run, jobs, faults_min, say
        self._last = self._last_growth = run.progress()

    def wait(self, seconds: float) -> bool:
        until = time.monotonic() + seconds
        while True:
            now = self._run.progress()
            if now.latest_mark != self._last.latest_mark:
                self._say(f"{now.acknowledged:7,} sent, {now.read:7,} delivered. {now.latest_mark}")
            self._last = now
            if now.acknowledged > self._last_growth.acknowledged:
                self._last_growth = now
            if now.elapsed_s - self._last_growth.elapsed_s > _STALL_S or not self._run.loading:
                self._run.doubt(f"The load stopped after {now.acknowledged:,} jobs.")
                return False
            if now.acknowledged >= self._jobs and now.faults >= self._faults_min:
                return False
            if time.monotonic() >= until:
                return True
            time.sleep(_TICK_S)
