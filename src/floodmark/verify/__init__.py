"""Drives numbered messages through any Kafka cluster, and judges what it saw. Internal.

It speaks only the Kafka protocol. Code that injects faults of its own uses it like this:

    plan = Plan("10.0.0.1:9092", replicas=3, client_settings={"acks": "all"})
    with Run(plan) as run:           # Creates the topic, and loads it from threads.
        run.mark("kill broker 2")    # A fault begins. From any thread.
        ...                          # See run.topic, run.group and run.progress() meanwhile.
        run.mark("restart broker 2", repair=True)
        run.doubt("It stayed down.") # If so. The run then cannot pass.
        result = run.finish()        # Ends the load, reads the topic to its end, and checks.
    result.verdict                   # "pass", "fail" or "inconclusive"
    result.as_json()                 # "acknowledged", "lost", "longest_outage_s", ...

`QueueRun` has a share group in place of the consumer group. The load goes on until `finish`, or
until `end_load`, after which no send is pending. The final read first writes to each partition, so
repair the cluster before `finish`. `summary.lines(result)` is what the command prints, and
`report.render(result)` is the HTML page.
"""

from floodmark.verify.plan import BadPlan, CannotStart, Plan
from floodmark.verify.queue import QueueRun
from floodmark.verify.result import Result
from floodmark.verify.run import Run

__all__ = ["BadPlan", "CannotStart", "Plan", "QueueRun", "Result", "Run"]
