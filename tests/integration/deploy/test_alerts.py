"""Prometheus's own evaluator shows that each example alert fires on its fault, and only on that."""

import subprocess
from pathlib import Path

import yaml

from tests.support import require

RULES = Path(__file__).resolve().parents[3] / "deploy/alerts.yml"
MINUTES = 120
DAY_S = 24 * 3600


def steady(value):
    return f"{value}+0x{MINUTES}"


def rising(step, start=0):
    return f"{start}{step:+}x{MINUTES}"


def histogram(name, labels, bound, share_below):
    return {
        f'{name}_bucket{{{labels}le="{le}"}}': rising(step)
        for le, step in ((bound, share_below), ("10.0", 1000), ("+Inf", 1000))
    }


def elections(kind):
    return f'floodmark_elections_total{{kind="{kind}"}}'


SHRINKS = 'floodmark_isr_changes_total{kind="shrink"}'
LAG = 'floodmark_group_lag_records{group="billing",topic="orders"}'
DELETED = LAG.replace("lag", "deleted")
WAITING, IN_FLIGHT, ARCHIVING, AGE = (
    f'floodmark_queue_{name}{{group="mailers",topic="mail"}}'
    for name in ("waiting_records", "in_flight_records", "archiving_records", "oldest_age_seconds")
)
MEMBERS = 'floodmark_queue_members{group="mailers"}'
LETTERS, LOST = (
    f'floodmark_queue_records_total{{event="{e}"}}' for e in ("dead_lettered", "deleted")
)
CERTIFICATE = 'floodmark_certificate_expiry_timestamp_seconds{listener="SSL"}'
KEYS = 'floodmark_jwks_failures{listener="SASL_SSL"}'
SYNCS = "floodmark_sync_duration_seconds", 'file="journal",', "0.25"
LOOP = "floodmark_event_loop_lag_seconds", "", "0.1"

#: A sample a minute, from a broker with a past, but nothing wrong now.
HEALTHY = {
    "up{}": steady(1),
    "floodmark_build_info{}": steady(1),
    "floodmark_controller{}": steady(1),
    'floodmark_cluster_brokers{state="down"}': "0x117 1x2",
    "floodmark_cluster_offline_partitions{}": "0x119 5",
    "floodmark_cluster_under_min_isr_partitions{}": "0x119 5",
    "floodmark_cluster_under_replicated_partitions{}": "0x115 3000x4",
    "floodmark_metadata_store_errors_total{}": "0x118 3 3",
    "floodmark_metadata_store_full{}": steady(0),
    elections("clean"): rising(5),
    elections("unclean"): steady(1),
    elections("longest_log"): steady(1),
    SHRINKS: "0x100 3000x9 6000x9",
    "floodmark_corrupt_replicas{}": steady(0),
    "floodmark_disk_full{}": steady(0),
    "floodmark_unread_kept_bytes{}": "0x115 900x4",
    "floodmark_unread_deleted_bytes_total{}": steady(900),
    "floodmark_disk_size_bytes{}": steady(10_000),
    "floodmark_disk_free_bytes{}": rising(-1, 9000),
    **histogram(*SYNCS, 999),
    **histogram(*LOOP, 990),
    LAG: rising(-100, 90_000),
    DELETED: steady(0),
    "floodmark_group_lags_omitted{}": "0x115 2x4",
    # A queue works through last month's backlog, and always has a letter on its way.
    MEMBERS: "4x112 0x3 4x3",
    WAITING: rising(-100, 90_000),
    IN_FLIGHT: steady(8),
    ARCHIVING: steady(1),
    AGE: rising(20, 30 * DAY_S),
    # Two others have just been moved back by a month, and work on.
    MEMBERS.replace("mailers", "early"): steady(4),
    AGE.replace("mailers", "early"): f"0x112 {30 * DAY_S}-600x7",
    ARCHIVING.replace("mailers", "late"): steady(1),
    AGE.replace("mailers", "late"): f"0x117 {30 * DAY_S}-600x2",
    LETTERS: steady(7),
    LOST: steady(7),
    'floodmark_refusals_total{limit="idle_time"}': rising(9),
    'floodmark_failed_logins_total{method="sasl"}': rising(1),
    CERTIFICATE: f"{13 * DAY_S}x60 {15 * DAY_S}x59",
    KEYS: "0x110 1+6x9",
    "process_open_fds{}": steady(100),
    "process_max_fds{}": steady(1000),
}
FAULTS = [
    ("PartitionsOffline", {"floodmark_cluster_offline_partitions{}": steady(1)}),
    ("PartitionsBelowMinimum", {"floodmark_cluster_under_min_isr_partitions{}": steady(1)}),
    ("PartitionsUnderReplicated", {"floodmark_cluster_under_replicated_partitions{}": steady(1)}),
    ("BrokerDown", {'floodmark_cluster_brokers{state="down"}': steady(1)}),
    ("ScrapeFailing", {"up{}": steady(0)}),
    ("NoController", {"floodmark_controller{}": steady(0)}),
    ("StoreUnreachable", {"floodmark_metadata_store_errors_total{}": rising(60)}),
    ("StoreFull", {"floodmark_metadata_store_full{}": steady(1)}),
    ("UncleanElection", {elections("unclean"): "0x100 1x19"}),
    ("UncleanElection", {elections("unclean"): "_x101 1x19"}),
    ("LongestLogElection", {elections("longest_log"): "0x100 1x19"}),
    ("LongestLogElection", {elections("longest_log"): "_x101 1x19"}),
    ("IsrFlapping", {SHRINKS: rising(1)}),
    ("CorruptReplica", {"floodmark_corrupt_replicas{}": steady(1)}),
    ("DiskFull", {"floodmark_disk_full{}": steady(1)}),
    ("DiskFillingUp", {"floodmark_disk_free_bytes{}": steady(900)}),
    ("DiskFillingUp", {"floodmark_disk_free_bytes{}": rising(-40, 9000)}),
    ("UnreadDataKept", {"floodmark_unread_kept_bytes{}": steady(900)}),
    ("UnreadDataDeleted", {"floodmark_unread_deleted_bytes_total{}": "0x100 900x19"}),
    ("SlowSyncs", histogram(*SYNCS, 900)),
    ("EventLoopBusy", histogram(*LOOP, 500)),
    ("GroupFallingBehind", {LAG: rising(1000)}),
    ("GroupMissedRecords", {DELETED: steady(1)}),
    ("GroupLagUnknown", {"floodmark_group_lags_omitted{}": steady(1)}),
    ("QueueLettersNotWritten", {AGE: rising(60)}),
    ("QueueStalled", {AGE: rising(60), ARCHIVING: steady(0), MEMBERS: steady(4)}),
    ("QueueHasNoMembers", {AGE: rising(60), ARCHIVING: steady(0), MEMBERS: steady(0)}),
    ("QueueDeadLetters", {LETTERS: "0x100 1x19"}),
    ("QueueJobsDeleted", {LOST: "0x100 1x19"}),
    ("LimitReached", {'floodmark_refusals_total{limit="connections"}': rising(1)}),
    ("FailedLogins", {'floodmark_failed_logins_total{method="sasl"}': rising(60)}),
    ("CertificateExpiring", {CERTIFICATE: steady(13 * DAY_S)}),
    ("CertificateExpiring", {CERTIFICATE: steady(60)}),
    ("SigningKeysStale", {KEYS: rising(6)}),
    ("FilesRunningOut", {"process_open_fds{}": steady(900)}),
]


def promtool(*arguments):
    command = [require("promtool", "`apt-get install prometheus`"), *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def case(series, *alerts):
    target = '{job="floodmark",instance="a:9080",'
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": f"{MINUTES}m",
        "exp_samples": [{"labels": f'{{alertname="Floodmark{a}"}}', "value": 1} for a in alerts],
    }
    return {
        "interval": "1m",
        "input_series": [
            {"series": name.replace("{", target), "values": values}
            for name, values in (HEALTHY | series).items()
        ],
        "promql_expr_test": [firing],
    }


def test_rules_are_valid():
    promtool("check", "rules", RULES)


def test_each_fault_fires_its_alert_and_no_other(tmp_path):
    (group,) = yaml.safe_load(RULES.read_text())["groups"]
    assert {rule["alert"] for rule in group["rules"]} == {f"Floodmark{name}" for name, _ in FAULTS}
    cases = [case({}), *(case(series, alert) for alert, series in FAULTS)]
    path = tmp_path / "cases.yml"
    path.write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": cases}))
    promtool("test", "rules", path)
