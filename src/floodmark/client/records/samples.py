"""A few of the records that were read from a partition, by which its log is known again. No I/O.

A restore or an unclean election can put new records at old offsets, under the same topic id and
leader epoch. A log only ever loses its end, so if it still has a sample, it has all below that.
The samples are dense near the end and thin out by halves, so there are at most 64.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from floodmark.provenance.ids import ConsumerRecord, hash_of


class Sample(NamedTuple):
    offset: int
    digest: str

    @classmethod
    def of(cls, record: ConsumerRecord) -> "Sample":
        headers = (part for name, value in record.headers for part in (name.encode(), value))
        digest = hash_of(b"%d" % record.timestamp, record.key, record.value, *headers)
        return cls(record.offset, digest[:10])

    @classmethod
    def by_time(cls, offset: int, timestamp: int) -> "Sample":
        """For a record of which no more is known."""
        return cls(offset, f"t{max(timestamp, 0)}")

    def is_of(self, record: ConsumerRecord) -> bool:
        return self in (Sample.of(record), Sample.by_time(record.offset, record.timestamp))


@dataclass(frozen=True)
class Samples:
    taken: tuple[Sample, ...] = ()
    """In the order of their offsets."""
    end: int = 0
    """The log had no record between the last sample and this offset."""
    from_start: bool = False
    """Whether the reader began at the log's start, so that it may go back there."""

    def plus(self, sample: Sample) -> "Samples":
        """With the last record that was read."""
        kept: dict[int, Sample] = {}
        for each in self.taken:
            if each.offset < sample.offset:
                kept.setdefault((sample.offset - each.offset).bit_length(), each)
        return Samples((*kept.values(), sample), sample.offset + 1, self.from_start)

    def reaching(self, end: int) -> "Samples":
        return replace(self, end=end) if self.taken and end > self.end else self

    def below(self, offset: int) -> "Samples":
        taken = tuple(each for each in self.taken if each.offset < offset)
        return Samples(taken, taken[-1].offset + 1 if taken else 0, self.from_start)

    def encode(self) -> str:
        """`end`, each sample's distance from it with its digest, and "start" if `from_start`."""
        words = [f"{self.end - each.offset}:{each.digest}" for each in reversed(self.taken)]
        return " ".join([str(self.end), *words, *["start"] * self.from_start])

    @classmethod
    def decode(cls, text: str | None) -> "Samples":
        """None are known if another program wrote the text."""
        try:
            end, *words = (text or "").removesuffix(" start").split()
            pairs = [word.split(":") for word in reversed(words)]
            taken = tuple(Sample(int(end) - int(distance), digest) for distance, digest in pairs)
            return cls(taken, int(end), (text or "").endswith(" start"))
        except ValueError:
            return cls()
