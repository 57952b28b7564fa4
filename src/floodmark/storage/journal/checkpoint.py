"""The `checkpoint` file: the catalog as of one journal position, from which recovery replays.

It holds two copies, so that one flipped bit does not cost the whole data directory. Each is a
series of gzip members, so that only those with a changed manifest need be encoded again.
"""

import copy
import gzip
import io
import json
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from floodmark.runtime.disk import Disk, read_file, replace_file
from floodmark.storage.directory import CHECKPOINT_FILE
from floodmark.storage.errors import needs_repair
from floodmark.storage.journal.rounds import JournalMark
from floodmark.storage.layout import add_checksum, strip_checksum
from floodmark.storage.log.manifest import Catalog, LogManifest

_LOGS_PER_PIECE = 32
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_durable_offset = operator.attrgetter("durable_offset")


class Checkpoint(NamedTuple):
    catalog: Catalog
    mark: JournalMark
    #: Whether the broker stopped cleanly after it, so that there is nothing to replay.
    is_clean: bool


class _Piece(NamedTuple):
    numbers: list[int]
    durable_offsets: list[int]
    encoded: bytes


class CatalogEncoder:
    """Encodes a catalog that is in use, again and again. One capture must end before the next.

    Appends move `durable_offset` unannounced, so a capture begins by copying those. Any other
    change is announced, and the manifest is copied then if a capture is under way.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._pieces: list[_Piece] = []
        #: The numbers of the manifests that have changed since the last capture began.
        self._changed: set[int] = set()
        #: While a capture is under way, those manifests as they were.
        self._originals: dict[int, LogManifest] | None = None

    def note_change(self, manifest: LogManifest) -> None:
        """Call before the change."""
        if self._originals is not None and manifest.number not in self._changed:
            self._originals[manifest.number] = copy.copy(manifest)
        self._changed.add(manifest.number)

    def capture(self, mark: JournalMark, *, clean: bool) -> Iterator[bytes]:
        """The catalog as it is now, encoded piece by piece as the result is iterated."""
        catalog = self._catalog
        heading = {"clean": clean, "journal": mark, "next_number": catalog.next_number, "logs": []}
        numbers, manifests = list(catalog.manifests), list(catalog.manifests.values())
        durable_offsets = list(map(_durable_offset, manifests))
        earlier, changed = iter(self._pieces), self._changed
        originals: dict[int, LogManifest] = {}
        self._pieces, self._changed, self._originals = [], set(), originals

        def encode(part: slice) -> bytes:
            logs = [originals.get(each.number, each).to_json() for each in manifests[part]]
            for log, offset in zip(logs, durable_offsets[part], strict=True):
                log["durable_offset"] = offset
            return _compressed(("," if part.start else "") + _to_json(logs)[1:-1])

        def pieces() -> Iterator[bytes]:
            yield _compressed(_to_json(heading).removesuffix("]}"))
            for start in range(0, len(numbers), _LOGS_PER_PIECE):
                part, piece = slice(start, start + _LOGS_PER_PIECE), next(earlier, None)
                facts = numbers[part], durable_offsets[part]
                if piece is None or piece[:2] != facts or not changed.isdisjoint(piece.numbers):
                    piece = _Piece(*facts, encode(part))
                self._pieces.append(piece)
                yield piece.encoded
            self._originals = None
            yield _compressed("]}")

        return pieces()


def capture(catalog: Catalog, mark: JournalMark, *, clean: bool) -> Iterator[bytes]:
    """For a catalog that does not change meanwhile."""
    return CatalogEncoder(catalog).capture(mark, clean=clean)


def _compressed(text: str) -> bytes:
    return gzip.compress(text.encode(), compresslevel=1, mtime=0)


def write(disk: Disk, data_dir: str, captured: Iterable[bytes]) -> None:
    content = add_checksum(b"".join(captured))
    replace_file(disk, f"{data_dir}/{CHECKPOINT_FILE}", content + content)


def read(disk: Disk, data_dir: str) -> Checkpoint | None:
    path = f"{data_dir}/{CHECKPOINT_FILE}"
    data = read_file(disk, path)
    if data is None:
        return None
    half = len(data) // 2
    content = strip_checksum(data[:half]) or strip_checksum(data[half:])
    if content is None:
        raise needs_repair(data_dir, f"{path} is damaged")
    if not content.startswith(b"{"):  # Format 1 is not compressed.
        content = gzip.GzipFile(fileobj=io.BytesIO(content)).read()
    captured = json.loads(content, object_hook=_decoded)
    manifests = {manifest.number: manifest for manifest in captured["logs"]}
    catalog = Catalog(manifests, captured["next_number"])
    return Checkpoint(catalog, JournalMark(*captured["journal"]), captured["clean"])


def _decoded(content: dict[str, Any]) -> object:
    return LogManifest.from_json(content) if "partition_id" in content else content
