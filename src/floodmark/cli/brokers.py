"""`floodmark brokers`: the brokers of a cluster."""

from collections import Counter

import click

from floodmark.cli.connection import REQUEST_TIMEOUT_S, Connection
from floodmark.cli.options import cluster_command
from floodmark.cli.terminal import print_json, print_table


@click.group()
def brokers() -> None:
    """List the brokers.

    \b
    Example:
      floodmark brokers list
    """


@brokers.command("list")
@cluster_command
def list_brokers(connection: Connection, as_json: bool) -> None:
    """List the brokers that are up, and those that are down but hold replicas.

    \b
    Example:
      floodmark brokers list --json
    """
    cluster = connection.ask(connection.admin.describe_cluster)
    topics = connection.admin.list_topics(timeout=REQUEST_TIMEOUT_S).topics.values()
    partitions = [partition for topic in topics for partition in topic.partitions.values()]
    leading = Counter(partition.leader for partition in partitions)
    holding = Counter(node for partition in partitions for node in partition.replicas)
    in_sync = Counter(node for partition in partitions for node in partition.isrs)
    up = {node.id: node for node in cluster.nodes}
    controller = cluster.controller.id if cluster.controller else None
    rows: list[dict[str, object]] = []
    for node_id in sorted({*up, *holding}):
        node = up.get(node_id)
        host = node and (f"[{node.host}]" if ":" in node.host else node.host)
        rows.append(
            {
                "id": node_id,
                "state": "up" if node else "down",
                "address": node and f"{host}:{node.port}",
                "rack": node and node.rack,
                "leaders": leading[node_id],
                "replicas": holding[node_id],
                "out_of_sync": holding[node_id] - in_sync[node_id],
            }
        )
    if as_json:
        print_json({"cluster_id": cluster.cluster_id, "controller": controller, "brokers": rows})
        return
    for row in rows:
        if row["id"] == controller:
            row["state"] = "up, controller"
    print_table(rows)
