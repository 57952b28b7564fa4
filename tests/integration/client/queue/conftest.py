from contextlib import closing

import pytest

from floodmark.client.worker.queue import polling
from tests.integration.client.queue_rig import QueueRig


@pytest.fixture
def rig(brisk_broker, topic_name, monkeypatch):
    monkeypatch.setattr(polling, "_OFFSETS_INTERVAL_S", 0.1)
    with closing(QueueRig(brisk_broker.bootstrap, topic_name, brisk_broker.kind)) as rig:
        yield rig
