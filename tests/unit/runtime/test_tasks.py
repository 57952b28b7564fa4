"""Task scopes on the real loop and the virtual one, and the pool of threads."""

import asyncio
import threading

import pytest

from floodmark.runtime import system
from floodmark.runtime.system import ThreadWorkers
from floodmark.runtime.tasks import TaskScope, wait_for_event
from floodmark.runtime.waiting import Signal
from tests.simulation import loop

both_loops = pytest.mark.parametrize("run", [system.run, loop.run], ids=["real", "virtual"])


@both_loops
def test_close_cancels_the_newest_task_first_and_reports_no_failure(run):
    ended, failures = [], []

    async def wait(number):
        try:
            await asyncio.Event().wait()
        finally:
            ended.append(number)

    async def main():
        scope = TaskScope(failures.append)
        for number in range(3):
            scope.spawn(wait(number))
        await asyncio.sleep(0)
        await scope.close()
        return list(ended)

    assert (run(main()), failures) == ([2, 1, 0], [])


@both_loops
def test_drain_waits_for_late_tasks_and_their_failures_are_reported(run):
    failures = []
    scope = TaskScope(failures.append)

    async def child():
        await asyncio.sleep(0.001)
        raise LookupError

    async def parent():
        scope.spawn(child())

    async def main():
        scope.spawn(parent())
        await scope.drain()

    run(main())
    assert [type(failure) for failure in failures] == [LookupError]


@both_loops
def test_waiting_for_an_event_clears_it(run):
    async def main():
        event = asyncio.Event()
        event.set()
        return [await wait_for_event(event, 0.001) for _ in range(2)]

    assert run(main()) == [True, False]


def test_jobs_run_side_by_side_on_no_more_threads_than_allowed():
    barrier = threading.Barrier(3, timeout=30)

    def job():
        barrier.wait()
        return threading.current_thread()

    async def main():
        workers = ThreadWorkers("test", 3)
        threads = set(await asyncio.gather(*(workers.run(job) for _ in range(9))))
        with pytest.raises(ZeroDivisionError):
            await workers.run(lambda: 1 / 0)
        await workers.close()
        return threads

    threads = system.run(main())
    for thread in threads:
        thread.join(30)
    assert [thread.is_alive() for thread in threads] == [False] * 3


def test_close_waits_for_a_job_whose_future_was_cancelled():
    gate, done = threading.Event(), []

    async def main():
        workers = ThreadWorkers("test", 1)
        workers.run(lambda: done.append(gate.wait(30))).cancel()
        asyncio.get_running_loop().call_later(0.01, gate.set)
        await workers.close()
        return list(done)

    assert system.run(main()) == [True]


@both_loops
def test_started_work_gets_a_task_only_if_it_waits(run):
    async def work(delays):
        for delay_s in delays:
            await asyncio.sleep(delay_s)
        return len(delays)

    async def main():
        scope = TaskScope(pytest.fail)
        started = [scope.start(work(delays)) for delays in ([], [0], [0.001, 0])]
        assert [isinstance(each, asyncio.Task) for each in started] == [False, True, True]
        return await asyncio.gather(*started)

    assert run(main()) == [0, 1, 2]


@both_loops
def test_started_work_that_is_cancelled_before_its_task_begins_still_cleans_up(run):
    ended = []

    async def work(awaited):
        try:
            await awaited
        finally:
            ended.append(awaited.cancelled())

    async def main():
        scope = TaskScope(pytest.fail)
        scope.start(work(asyncio.get_running_loop().create_future()))
        await scope.close()

    run(main())
    assert ended == [True]


@both_loops
def test_signal_wakes_all_who_wait_and_is_kept_for_one_who_comes_later(run):
    async def main():
        signal = Signal()
        waiting = [asyncio.ensure_future(signal.wait(timeout_s)) for timeout_s in (None, 60)]
        await asyncio.sleep(0)
        signal.set()
        outcomes = [*await asyncio.gather(*waiting), await signal.wait(0.001)]
        signal.set()
        return [*outcomes, await signal.wait(0), await signal.wait(0)]

    assert run(main()) == [True, True, False, True, False]
