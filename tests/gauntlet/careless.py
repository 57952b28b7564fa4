"""A Floodmark broker without the checks that Apache Kafka lacks. It starts faster than Kafka."""

import sys

from floodmark.testing.broker_set import BrokerSet
from tests.conftest import SMALL_JOURNAL
from tests.support import FloodmarkProcess

#: It takes a new producer at any sequence, any repeated sequence for a retry, and late requests.
_PROGRAM = """
import os
os.environ["FLOODMARK_INTERPRETED"] = "1"  # Compiled code cannot be patched.

from floodmark.cli.main import main
from floodmark.coordinator.transaction.shard import TransactionCoordinatorShard
from floodmark.partition.produce_order import ProduceOrder
from floodmark.storage.log import producers

check = producers.ProducerStateManager.check
producers.ProducerStateManager.check = lambda states, header, **options: (
    check(states, header, **options) if header.producer_id in states else None
)
producers._Producer.has_ended = lambda *_: False
ProduceOrder.note_refused = lambda *_: None
ProduceOrder.may_be_late = lambda *_: False
TransactionCoordinatorShard._check_connection = lambda *_: None
main()
"""


def careless_broker(directory):
    settings = SMALL_JOURNAL | {"transaction.state.log.num.partitions": 1}
    program = [sys.executable, "-c", _PROGRAM]
    return BrokerSet([FloodmarkProcess(directory, settings, program=program)])
