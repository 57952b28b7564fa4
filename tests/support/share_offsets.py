"""The requests that describe, alter and delete a share group's offsets."""

from floodmark.protocol.messages import alter_share_group_offsets as alter
from floodmark.protocol.messages import delete_share_group_offsets as delete
from floodmark.protocol.messages import describe_share_group_offsets as describe


def describe_request(group, topic=None, partitions=(0,)):
    """With no topic, it asks for all of the group's offsets."""
    topics = topic and [describe.DescribeShareGroupOffsetsRequestTopic(topic, partitions)]
    asked = describe.DescribeShareGroupOffsetsRequestGroup(group, topics)
    return describe.DescribeShareGroupOffsetsRequest([asked])


def alter_request(group, topic, offsets):
    partitions = [alter.AlterShareGroupOffsetsRequestPartition(*each) for each in offsets.items()]
    topics = [alter.AlterShareGroupOffsetsRequestTopic(topic, partitions)]
    return alter.AlterShareGroupOffsetsRequest(group, topics)


def delete_request(group, *topics):
    asked = [delete.DeleteShareGroupOffsetsRequestTopic(topic) for topic in topics]
    return delete.DeleteShareGroupOffsetsRequest(group, asked)
