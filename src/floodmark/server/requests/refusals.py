"""The response that refuses all of a request, for any API.

A response mirrors its request: an item for each topic, partition or group that was named, with the
same key. So one walk over the two layouts serves every API, given the names in which they differ.
It sees nothing but the request, so it can give nothing away.
"""

import dataclasses
import functools
from collections.abc import Generator
from typing import Any, cast

from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.alter_user_scram_credentials import (
    AlterUserScramCredentialsRequest,
)
from floodmark.protocol.messages.fetch import FetchResponse
from floodmark.protocol.messages.metadata import MetadataResponse
from floodmark.protocol.schema import Request, Response, fields_of

_ERROR_FIELDS = ("error_code", "partition_error_code")
#: The fields that say which item of the request a result is for.
_KEY_FIELDS = (
    *("name", "topic", "topic_name", "topic_id", "index", "partition", "partition_index"),
    *("partition_id", "group_id", "member_id", "key", "transactional_id", "producer_id"),
    *("resource_type", "resource_name", "user", "allow_replication_factor_change"),
    *("entity_type", "entity_name"),
)
#: The numbers for which a refusal gives -1.
_UNKNOWN_FIELDS = (
    "base_offset",
    "high_watermark",
    "low_watermark",
    "committed_offset",
    "node_id",
    "port",
)
#: What the request calls a field of the response, if not the same.
_ASKED_AS = {
    "responses": ("topic_data", "topics", "topic_names", "resources"),
    "results": ("topics", "groups_names", "resources", "creations", "users"),
    "groups": ("group_ids",),
    "partition_responses": ("partition_data",),
    "partitions": ("partition_indexes",),
    "partition_index": ("partition",),
    "coordinators": ("coordinator_keys",),
    "transaction_states": ("transactional_ids",),
    "results_by_topic_v3_and_below": ("v3_and_below_topics",),
    "results_by_partition": ("partitions",),
    "replica_election_results": ("topic_partitions",),
    "partition_result": ("partitions",),
    "filter_results": ("filters",),
    "user": ("name",),
}
#: These responses keep their own error field for a few errors, and report others item by item.
_ERRORS_OF_THE_WHOLE: dict[type, tuple[ErrorCode, ...]] = {
    FetchResponse: (ErrorCode.FETCH_SESSION_ID_NOT_FOUND, ErrorCode.INVALID_FETCH_SESSION_EPOCH),
    MetadataResponse: (ErrorCode.REBOOTSTRAP_REQUIRED,),
}

_fields_of = functools.cache(fields_of)


class Refuser:
    def __init__(self, version: int, error: ErrorCode, message: str | None = None) -> None:
        self._version = version
        self._error = error
        self._message = message
        #: Whether the response had a place for the error.
        self.has_error = False

    def refuse(self, request: Request) -> Response:
        steps = self.refuse_in_steps(request)
        try:
            while True:
                next(steps)
        except StopIteration as finished:
            return cast(Response, finished.value)

    def refuse_in_steps(self, request: Request) -> Generator[None, None, Response]:
        """It yields for each item."""
        return self._answer(request.RESPONSE, request)

    def _answer(self, kind: type, asked: object) -> Generator[None, None, Any]:
        """`asked` is the matching part of the request: a structure, or a bare key."""
        values: dict[str, object] = {}
        bare_keys = [] if dataclasses.is_dataclass(asked) else [asked]
        for name, layout, _ in _fields_of(kind):
            if not layout.since <= self._version <= layout.until:
                continue
            if name in _ERROR_FIELDS:
                if self._error in _ERRORS_OF_THE_WHOLE.get(kind, (self._error,)):
                    values[name], self.has_error = self._error, True
            elif name == "error_message":
                values[name] = self._message
            elif name in _UNKNOWN_FIELDS:
                values[name] = -1
            elif name in _KEY_FIELDS:
                if (key := bare_keys.pop() if bare_keys else _find(asked, name)) is not None:
                    values[name] = key
            elif isinstance(layout.kind, list) and name != "configs":
                values[name] = answers = []
                for item in _find(asked, name) or ():
                    answers.append((yield from self._answer(layout.kind[0], item)))
                    yield
            elif name == "current_leader" and layout.tag is None:  # It cannot be left out.
                values[name] = cast(type, layout.kind)(leader_id=-1, leader_epoch=-1)
        return kind(**values)


def _find(asked: object, name: str) -> Any:
    if not dataclasses.is_dataclass(asked):
        return None
    if isinstance(asked, AlterUserScramCredentialsRequest):
        return sorted(
            {change.name for changes in (asked.deletions, asked.upsertions) for change in changes}
        )
    found = [getattr(asked, each, None) for each in (name, *_ASKED_AS.get(name, ()))]
    return next(filter(None, found), found[0])
