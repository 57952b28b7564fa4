"""The message browser: a page of one partition, found by offset or by time."""

from datetime import UTC, datetime
from typing import NamedTuple

from floodmark.admin.offsets import Partition
from floodmark.admin.records import pages
from floodmark.admin.records.pages import PageReader, Unreadable
from floodmark.admin.wording import right_to_read
from floodmark.cluster.records import Topic
from floodmark.console import text
from floodmark.console.pages.request import (
    Content,
    PageRequest,
    Refusal,
    forbidden,
    link,
    no_such,
    whole_number,
)
from floodmark.console.text import Shown
from floodmark.provenance.origins import own_headers
from floodmark.runtime.tasks import Pacer

MESSAGES_PER_PAGE = 25
_VALUE_BYTES_MAX = 8192
_KEY_BYTES_MAX = 1024
_HEADER_BYTES_MAX = 256
_STACK_BYTES_MAX = 8192
_PARTITIONS_TRIED = 500


class DeadLetter(NamedTuple):
    #: The topic, partition, offset, time and group, as `client.dead_letters` reads them.
    origin: tuple[str, int, int, int | None, str | None] | None
    exception: str
    message: str
    stack: str
    is_parked: bool
    replays: int
    #: Only a queue's letter tells these.
    deliveries: int | None
    lacks_record: bool


class Row(NamedTuple):
    record: pages.Record
    key: Shown
    value: Shown
    headers: list[tuple[str, Shown]]
    headers_left_out: int
    letter: DeadLetter | None


async def messages(request: PageRequest) -> Content:
    topic = request.visible_topic(request.topic_name)
    if topic is None:
        raise no_such("topic")
    if not request.viewer.reads_topic(topic.name):
        raise forbidden(right_to_read(topic.name))
    partition = await _partition(request, topic)
    content: Content = {
        "name": topic.name,
        "partition": partition,
        "partitions": len(topic.assignment),
        "sought": request.query.get("from", "").strip(),
    }
    try:
        return content | await _browse(request, (topic.name, partition))
    except Unreadable as error:
        return content | {"problem": str(error), "status": 503}
    except Refusal as refusal:
        return content | {"problem": refusal.detail, "status": refusal.status}


async def _partition(request: PageRequest, topic: Topic) -> int:
    """The one that was asked for, or else the first that was ever written to."""
    count = len(topic.assignment)
    if asked := request.query.get("partition"):
        partition = whole_number(asked)
        if partition is None or partition >= count:
            raise Refusal(404, "No such partition", f"This topic's are numbered 0 to {count - 1}.")
        return partition
    tried = [(topic.name, index) for index in range(min(count, _PARTITIONS_TRIED))]
    ends = await request.lookups.high_watermarks(tried)
    return min((index for (_, index), end in ends.items() if end), default=0)


async def _browse(request: PageRequest, at: Partition) -> Content:
    lookups = request.lookups
    start = (await lookups.start_offsets([at])).get(at)
    end = (await lookups.high_watermarks([at])).get(at)
    if start is None or end is None:
        raise Unreadable("The partition is offline, or its leader does not answer.")
    reader = PageReader(
        lambda *asked: lookups.client.ask(lookups.leader(at), *asked),
        at,
        Pacer(request.clock),
        request.workers,
    )
    sought = await _sought(request, at, end)
    if sought is None:
        before = whole_number(request.query.get("before", ""))
        edge = end if before is None else min(max(before, start), end)
        page = await reader.before(start, edge, MESSAGES_PER_PAGE)
    else:
        page = await reader.after(min(max(sought, start), end), end, MESSAGES_PER_PAGE)

    def to(name: str, offset: int | None) -> str:
        return link(request.path, {"partition": at[1], name: offset})

    has_older, has_newer = page.start > start, page.end < end
    return {
        "rows": await request.workers.run(lambda: [_row(record) for record in page.records]),
        "start": start,
        "end": end,
        "is_gone": sought is not None and sought < start,
        "is_cut_short": reader.is_spent and len(page.records) < MESSAGES_PER_PAGE,
        "oldest": has_older and to("from", start),
        "older": has_older and to("before", page.start),
        "newer": has_newer and to("from", page.end),
        "newest": has_newer and to("before", None),
    }


async def _sought(request: PageRequest, at: Partition, end: int) -> int | None:
    typed = request.query.get("from", "").strip()
    if not typed:
        return None
    if (offset := whole_number(typed)) is not None:
        return offset
    try:
        moment = datetime.fromisoformat(typed.upper().removesuffix("UTC").strip())
        time_ms = round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)
    except (ValueError, OverflowError):
        detail = "Give an offset such as 1200, or a time such as 2025-01-31 09:30, which is UTC."
        raise Refusal(400, "", f"That is neither an offset nor a time. {detail}") from None
    found = (await request.lookups.offsets_at([at], max(time_ms, 0))).get(at)
    if found is None:
        raise Unreadable("The partition's leader did not find that time soon enough.")
    return found if found >= 0 else end


def _row(record: pages.Record) -> Row:
    # The client library is slow to import, and here that holds up only the console's thread.
    from floodmark.client.records import dead_letters

    fields = pages.fields_of(record)
    named = [
        (bytes((n or b"")[:_HEADER_BYTES_MAX]).decode(errors="replace"), v)
        for n, v in fields.headers
    ]
    heads = [(name, None if v is None else bytes(v[:_STACK_BYTES_MAX])) for name, v in named]
    origin, cause = dead_letters.read_origin(heads), dead_letters.read_cause(heads)
    is_parked, letter = dead_letters.is_parked(heads), None
    if origin or any(cause):
        counts = dead_letters.replay_count(heads), dead_letters.delivery_count(heads)
        lacks_record = dead_letters.lacks_record(fields.key, fields.value, heads)
        letter = DeadLetter(origin, *cause, is_parked, *counts, lacks_record)
        own = {name for name, _ in own_headers(heads)}
        named = [header for header in named if header[0] in own]
    return Row(
        record,
        text.show(fields.key, _KEY_BYTES_MAX),
        text.show(fields.value, _VALUE_BYTES_MAX),
        [(name, text.show(value, _HEADER_BYTES_MAX)) for name, value in named],
        fields.header_count - len(fields.headers),
        letter,
    )
