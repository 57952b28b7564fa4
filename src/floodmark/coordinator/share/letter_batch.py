"""Makes one batch of dead letters out of what was read from a log. It does no I/O.

A letter has its record's key, value and headers, the headers that Kafka gives it (KIP-1191), and
those that the library's workers do. Its methods may take long, so they are for a thread.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace

from floodmark.coordinator.group.share.state import Cause, StateBatch
from floodmark.protocol.records import batches, compression, thinning
from floodmark.protocol.records.batches import BatchHeader, Record
from floodmark.protocol.records.compression import DECOMPRESSED_BYTES_MAX, Compression
from floodmark.protocol.records.validation import ENTRIES_MAX
from floodmark.protocol.schema import Buffer
from floodmark.provenance import origins
from floodmark.provenance.ids import ConsumerRecord, for_letter, letter_origin

#: Has, as a batch of one record, the headers that would take a letter past a batch's limit on them.
SURPLUS_HEADERS = "floodmark-surplus-headers"

#: The most that the lengths and offsets of a record, and of a header, can take.
_RECORD_OVERHEAD_BYTES = 32
_HEADER_OVERHEAD_BYTES = 10
#: No further batch is opened after this much has been decompressed.
_OPENED_BYTES_MAX = 16 << 20


class LetterBatch:
    def __init__(
        self,
        group_id: str,
        place: tuple[str, int],
        wanted: Mapping[int, StateBatch],
        *,
        copies_records: bool,
        room_bytes: int,
        now_ms: int,
        exceptions: Mapping[int, origins.Headers] | None = None,
    ) -> None:
        """`wanted` has the offsets in order. The first letter is taken even if it has no room.

        `exceptions` may quote their records, so they go only where the records do.
        """
        self._exceptions = exceptions or {}
        self._group_id = group_id
        self._topic, self._index = place
        self._wanted = wanted
        self._copies_records = copies_records
        self._room_bytes = room_bytes - batches.HEADER_BYTES
        self._now_ms = now_ms
        self._letters: list[Record] = []
        self._codec = Compression.NONE
        self._opened_bytes = 0
        self.is_full = False
        #: The offsets that have a letter here, and those that have not been looked for yet.
        self.offsets: list[int] = []
        self.remaining = deque(wanted)

    def pass_below(self, offset: int) -> None:
        """The log has no further record below this."""
        while self.remaining and self.remaining[0] < offset:
            self.remaining.popleft()

    def add(self, data: Buffer) -> None:
        """Take what is wanted of whole batches, which begin at the first remaining offset."""
        for header, batch in batches.split(data):
            if not self.remaining or self.is_full:
                return
            has_data = header.record_count and not header.attributes & batches.CONTROL
            if has_data and self.remaining[0] < header.end_offset:
                for record in self._wanted_records(header, batch):
                    if not self._take(header, record):
                        self.is_full = True
                        return
            self.pass_below(header.end_offset)
            self.is_full = self._opened_bytes >= _OPENED_BYTES_MAX

    def build(self, producer_id: int, sequence: int, bytes_max: int) -> bytearray:
        """It is compressed if its records were, or if it would else be over `bytes_max`."""
        epoch = 0 if producer_id >= 0 else -1
        batch = batches.build(
            self._letters, producer_id=producer_id, producer_epoch=epoch, base_sequence=sequence
        )
        codec = self._codec or (Compression.GZIP if len(batch) > bytes_max else Compression.NONE)
        records = memoryview(batch)[batches.HEADER_BYTES :]
        if not codec or len(records) > DECOMPRESSED_BYTES_MAX:
            return batch
        header = replace(batches.read_header(batch), attributes=int(codec))
        return batches.assemble(header, compression.compress(codec, records))[1]

    def _wanted_records(self, header: BatchHeader, batch: memoryview) -> Iterator[Record]:
        data: Buffer = batch[batches.HEADER_BYTES :]
        if codec := header.attributes & batches.COMPRESSION_MASK:
            data = compression.decompress(codec, data, is_stored=True)
            self._opened_bytes += len(data)
        data = bytes(data)
        plain = replace(header, attributes=header.attributes & ~batches.COMPRESSION_MASK)
        for delta, *_, start, end in thinning.outline_records(data, header.record_count):
            self.pass_below(offset := header.base_offset + delta)
            if not self.remaining:
                return
            if offset == self.remaining[0]:
                alone = thinning.with_records(plain, memoryview(data)[start:end], 1, 0)[1]
                yield next(batches.read_records(alone))

    def _take(self, header: BatchHeader, record: Record) -> bool:
        letter = self._letter(header, record)
        size = _RECORD_OVERHEAD_BYTES + len(letter.key or b"") + len(letter.value or b"")
        size += sum(_HEADER_OVERHEAD_BYTES + len(n) + len(v or b"") for n, v in letter.headers)
        if self._letters and size > self._room_bytes:
            return False
        self._room_bytes -= size
        self._letters.append(letter)
        self._codec = self._codec or Compression(header.attributes & batches.COMPRESSION_MASK)
        self.offsets.append(self.remaining.popleft())
        return True

    def _letter(self, header: BatchHeader, record: Record) -> Record:
        run = self._wanted[record.offset]
        shared = self._kafkas_headers(record.offset, run)
        if not self._copies_records:  # Without an origin, nothing replays it as an empty record.
            return Record(None, None, self._now_ms, _encoded(shared + _cause_headers(run)))
        headers = [(name.decode(), value) for name, value in record.headers]
        has_append_time = bool(header.attributes & batches.LOG_APPEND_TIME)
        content = record.offset, record.key, record.value, headers, record.timestamp
        logged = ConsumerRecord(self._topic, self._index, *content, has_append_time)
        origin = letter_origin(logged, self._group_id)
        own = _encoded(origins.own_headers(for_letter(logged, origin)))
        cause = self._exceptions.get(record.offset) or _cause_headers(run)
        added = _encoded(shared + origin.headers() + cause)
        if len(own) > (room := ENTRIES_MAX - len(added) - 2):
            surplus = bytes(batches.build([Record(None, None, headers=own[room:])]))
            own[room:] = [(SURPLUS_HEADERS.encode(), surplus)]
        return Record(record.key, record.value, self._now_ms, own + added)

    def _kafkas_headers(self, offset: int, run: StateBatch) -> origins.Headers:
        # Programs tell the two causes apart by these very words.
        message = "Offset delivery count exceeded the threshold."
        values = {
            "topic": self._topic,
            "partition": self._index,
            "offset": offset,
            "group": self._group_id,
            "delivery.count": run.delivery_count,
            "message": "Offset rejected by client." if run.cause == Cause.REJECTED else message,
        }
        return [(origins.SHARE_PREFIX + name, str(each).encode()) for name, each in values.items()]


def _cause_headers(run: StateBatch) -> origins.Headers:
    count = run.delivery_count
    if run.cause == Cause.REJECTED:
        kind, text = "Rejected", f"A consumer rejected it at delivery {count}."
    elif run.cause == Cause.RELEASED:
        kind, text = (
            "DeliveryLimitReached",
            f"A consumer released it at delivery {count}, its last.",
        )
    else:
        kind, text = "DeliveryLimitReached", f"No consumer answered delivery {count}, its last."
    return [
        (origins.EXCEPTION_CLASS, f"floodmark.queue.{kind}".encode()),
        (origins.EXCEPTION_MESSAGE, text.encode()),
    ]


def _encoded(headers: origins.Headers) -> list[tuple[bytes, bytes | None]]:
    return [(name.encode(), value) for name, value in headers]
