"""What `floodmark log` prints. Nothing that comes from a file reaches the terminal unescaped."""

import contextlib
import json
import sys
from typing import Any

from floodmark.admin.wording import counted
from floodmark.cli.terminal import print_outcome, text_or_base64, visible, wants_json
from floodmark.protocol.errors import KafkaError
from floodmark.protocol.records import batches
from floodmark.protocol.records.batches import BatchHeader
from floodmark.protocol.records.compression import Compression
from floodmark.runtime.disk import Disk
from floodmark.storage.errors import Damage
from floodmark.storage.layout import file_name
from floodmark.storage.offline.checker import LogCheck
from floodmark.storage.offline.inspection import DirectoryContents, FoundLog
from floodmark.storage.offline.repair import Repair
from floodmark.storage.offline.walker import Batch, SegmentWalker

Fields = dict[str, Any]

_CODECS = {int(codec): codec.name.lower() for codec in Compression}


def dump(disk: Disk, log: FoundLog, with_records: bool) -> bool:
    """Returns whether every batch below the durable offset could be read."""
    is_sound, as_json = True, wants_json()
    for base in log.bases:
        path = f"{log.directory}/{file_name(base)}"
        if not as_json:
            _say(path)
        with contextlib.closing(disk.open(path)) as file:
            for step in (walk := SegmentWalker(file, base)):
                fields: Fields = {"position": step.position}
                if isinstance(step, Batch):
                    fields |= _batch_fields(step.header)
                else:
                    fields |= {"size": step.size, "base_offset": step.offset}
                if step.problem:
                    fields["problem"] = step.problem
                if with_records and isinstance(step, Batch):
                    fields |= _record_fields(step, walk.read(step.position, step.header.size))
                if "problem" in fields:
                    is_torn = fields["base_offset"] >= log.manifest.durable_offset
                    is_sound &= is_torn and not log.is_guess
                if as_json:
                    print(json.dumps({"file": path, **fields}))
                else:
                    records = fields.pop("records", ())
                    _say(f"  batch {_pairs(fields)}")
                    for record in records:
                        _say(f"    record {_pairs(record)}")
    sys.stdout.flush()
    return is_sound


def print_check(contents: DirectoryContents, checks: list[tuple[FoundLog, LogCheck]]) -> bool:
    """Returns whether all is sound."""
    logs = [_check_fields(log, check) for log, check in checks]
    faults = sum(len(log["faults"]) for log in logs) + bool(contents.problem)
    if wants_json():
        print_outcome(as_json={"sound": not faults, **_contents_fields(contents), "logs": logs})
        return not faults
    if contents.problem:
        _say(f"Fault: {contents.problem}.")
    for log in logs:
        for fault in log["faults"]:
            _say(f"Corrupt: {_place(fault)}.")
        if log["torn_tail"]:
            _say(f"No fault: a start will cut an unsynced write from {_place(log['torn_tail'])}.")
        if log["covered"]:
            _say(f"No fault: {log['directory']} lacks {_ranges(log['covered'])} since a repair.")
    if appends := sum(log["journal_appends"] for log in logs):
        _say(f"No fault: a start will replay {counted(appends, 'append')} from the journal.")
    if suspect := sum(log["suspect"] and not log["faults"] for log in logs):
        _say(f"A start will report {counted(suspect, 'log')} as having perhaps lost data.")
    _say_unlisted(contents)
    records = counted(sum(log["records"] for log in logs), "record")
    verdict = "no faults"
    if faults:
        verdict = f"{counted(faults, 'fault')}. See `floodmark log repair --help`"
    _say(f"Checked {records} in {counted(len(logs), 'log')}: {verdict}.")
    return not faults


def losses(repair: Repair) -> list[str]:
    """What a repair would give up, in words."""
    lines = [
        f"{job.log.directory} would lose {_ranges(job.check.lost)}."
        for job in repair.logs
        if job.check.lost
    ]
    if problem := repair.contents.problem:
        lines.append(f"{problem}, so any log may lack its newest records.")
    return lines


def print_repair(repair: Repair, dry_run: bool) -> None:
    contents = repair.contents
    logs: list[Fields] = [
        {
            "directory": job.log.directory,
            "faults": [_damage_fields(job.log, fault) for fault in job.check.faults],
            "mended": [_damage_fields(job.log, fault) for fault in job.check.mended],
            "lost": job.check.lost,
            "covered": job.check.covered,
            "log_end_offset": job.check.end_offset,
            "kept": job.kept,
        }
        for job in repair.logs
    ]
    if wants_json():
        summary = {"dry_run": dry_run, **_contents_fields(contents)}
        print_outcome(as_json={**summary, "kept": repair.kept, "logs": logs})
        return
    if contents.problem:
        _say(f"{contents.problem}, so each log is taken as its own files have it.")
        _say("Any of them may lack its newest records, and give their offsets out again.")
    for log in logs:
        for fault in log["faults"]:
            _say(f"{'Mendable' if fault in log['mended'] else 'Corrupt'}: {_place(fault)}.")
        if log["covered"]:
            _say(f"{log['directory']}: lost {_ranges(log['covered'])} in an earlier repair.")
        lost = _ranges(log["lost"]) or "no offsets"
        _say(f"{log['directory']}: {'would lose' if dry_run else 'lost'} {lost}.")
    for path in (*repair.kept, *(path for log in logs for path in log["kept"])):
        _say(f"The original is kept as {path}.")
    _say_unlisted(contents)
    if not logs and not contents.problem:
        _say("Nothing needs repair.")
    elif dry_run:
        _say("Nothing was changed.")
    else:
        _say(f"Repaired {counted(len(contents.logs if contents.problem else logs), 'log')}.")


def _check_fields(log: FoundLog, check: LogCheck) -> Fields:
    record, faults = log.manifest, check.faults
    if record.damage and not faults:
        problem = f"marked as damaged ({record.damage.problem}), and offline until a repair"
        faults = [record.damage._replace(problem=problem)]
    return {
        "directory": log.directory,
        "start_offset": record.start_offset,
        "log_end_offset": check.end_offset,
        "durable_offset": None if log.is_guess else record.durable_offset,
        "batches": check.batches,
        "records": check.records,
        "faults": [_damage_fields(log, fault) for fault in faults],
        "torn_tail": check.torn and _damage_fields(log, check.torn),
        "journal_appends": len(log.redo.appends),
        "suspect": record.suspect or check.end_offset < (log.redo.doubtful_end or 0),
        "covered": check.covered,
    }


def _contents_fields(contents: DirectoryContents) -> Fields:
    return {"problem": contents.problem, "unlisted": contents.unlisted}


def _damage_fields(log: FoundLog, damage: Damage) -> Fields:
    return {
        "file": f"{log.directory}/{damage.file_name}",
        "position": damage.position,
        "offset": damage.offset,
        "problem": damage.problem,
    }


def _batch_fields(header: BatchHeader) -> Fields:
    codec = header.attributes & batches.COMPRESSION_MASK
    return {
        "size": header.size,
        "base_offset": header.base_offset,
        "last_offset": header.end_offset - 1,
        "count": header.record_count,
        "leader_epoch": header.leader_epoch,
        "max_timestamp": header.max_timestamp,
        "compression": _CODECS.get(codec, codec),
        "producer_id": header.producer_id,
        "producer_epoch": header.producer_epoch,
        "base_sequence": header.base_sequence,
    }


def _record_fields(batch: Batch, data: bytes) -> Fields:
    whole = batch.header.pack() + data[batches.HEADER_BYTES :]
    try:
        records = [
            {
                "offset": record.offset,
                "timestamp": record.timestamp,
                "key": text_or_base64(record.key),
                "value": text_or_base64(record.value),
                "headers": [
                    [text_or_base64(name), text_or_base64(value)] for name, value in record.headers
                ],
            }
            for record in batches.read_records(whole)
        ]
    except (KafkaError, ValueError, IndexError):
        return {"problem": "the batch matches its CRC, but its records cannot be read"}
    return {"records": records}


def _pairs(fields: Fields) -> str:
    return " ".join(f"{name}={json.dumps(v, ensure_ascii=False)}" for name, v in fields.items())


def _place(fault: Fields) -> str:
    return "{file} at position {position} (offset {offset}): {problem}".format_map(fault)


def _ranges(ranges: list[tuple[int, int]]) -> str:
    return ", ".join(f"offset {a}" if a == b else f"offsets {a} to {b}" for a, b in ranges)


def _say_unlisted(contents: DirectoryContents) -> None:
    for path in contents.unlisted:
        _say(f"{path} belongs to no known partition, and is left alone.")


def _say(line: str) -> None:
    encoding = sys.stdout.encoding
    print(visible(line).encode(encoding, "backslashreplace").decode(encoding))
