"""Keeps a short request from asking for one long answer many times over."""

from collections.abc import Hashable, Sequence

from floodmark.server.api import CloseConnection

#: Kafka answers each mention, and a client that names something twice may count on that.
REPEATS_MAX = 100


def check_repeats(asked: Sequence[Hashable]) -> None:
    if len(asked) > REPEATS_MAX and len(asked) - len(set(asked)) > REPEATS_MAX:
        raise CloseConnection(f"a request repeats what it asks for more than {REPEATS_MAX} times")
