"""Members of a share group that a test steps by hand."""

from dataclasses import replace

from floodmark.coordinator.group.share.heartbeat import ShareHeartbeat
from floodmark.protocol.identifiers import PartitionId
from floodmark.protocol.messages.share_group_heartbeat import ShareGroupHeartbeatRequest
from tests.unit.coordinator.group.consumer.members import World


class ShareWorld(World):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.set_interval(0)

    def set_interval(self, interval_ms):
        self.view.of_groups = replace(self.view.of_groups, share_assignment_interval_ms=interval_ms)

    def key(self, index=0, topic="t"):
        return PartitionId(self.view.image.topics[topic].topic_id, index)


class Worker:
    """It names its topics only when it joins, or when they have changed."""

    def __init__(self, world, member_id, names=("t",), principal="User:a"):
        self.world, self.member_id, self.names, self.principal = world, member_id, names, principal
        self.epoch, self.owned = 0, set()

    def send(self, names=None, epoch=None, connection=1):
        """The reply is returned, and is lost to the member."""
        self.names = self.names if names is None else names
        epoch = self.epoch if epoch is None else epoch
        request = ShareGroupHeartbeatRequest(
            "g", self.member_id, epoch, None, names if epoch else self.names
        )
        heartbeat = ShareHeartbeat(request, "client", "127.0.0.1", self.principal, connection)
        heartbeat.validate()
        return self.world.shard.share.heartbeat(heartbeat)

    def step(self, names=None, **options):
        response = self.send(names, **options)
        self.epoch = response.member_epoch
        if response.assignment:
            topics = response.assignment.topic_partitions
            self.owned = {(self.world.names[t.topic_id], i) for t in topics for i in t.partitions}
        return self

    def leave(self):
        self.epoch, self.owned = 0, set()
        self.send(epoch=-1)
