"""How counts, partitions and addresses are written in a sentence."""

from collections.abc import Sequence

from floodmark.config.group import DEAD_LETTER_SUFFIX


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def duration(seconds: float) -> str:
    """In the largest unit of which it has at least two."""
    units = ("d", 86_400), ("h", 3600), ("min", 60)
    unit, size = next((each for each in units if seconds >= 2 * each[1]), ("s", 1))
    return f"{int(seconds // size):,} {unit}"


def label(partition: tuple[str, int]) -> str:
    return f"{partition[0]}-{partition[1]}"


def some_partitions(partitions: Sequence[tuple[str, int]]) -> str:
    return f"{counted(len(partitions), 'partition')}, such as {label(partitions[0])}"


def right_to_read(topic: str) -> str:
    """What an ACL must allow."""
    if not topic.endswith(DEAD_LETTER_SUFFIX):
        return "Read on the topic"
    return (
        "Read on the topic by its whole name, since it holds a queue's dead letters. A prefix or *"
        " is enough only if you may also read the topic that they came from"
    )


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
