"""The guide to audit and verify, with shorter loads."""

import json

import pytest

from tests.support.manual import example, names_in, rows

pytestmark = pytest.mark.floodmark_only

PAGE = "docs/guides/checking.md"
COMPOSE = """
services:
  kafka:
    image: apache/kafka:4.0.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
"""
APPLICATION = """
spring:
  kafka:
    producer: {acks: all}
    consumer: {group-id: billing}
"""


def test_the_sample_is_what_its_command_prints(tmp_path):
    (tmp_path / "shop.properties").write_text("bootstrap.servers=kafka:9092\nacks=1\n")
    printed = example(PAGE, "audit --producer shop").run(tmp_path, exit_code=1)
    for part in example(PAGE, "no-idempotence (duplicate)").text.split("...\n"):
        assert part in printed


def test_files_are_judged_together(tmp_path):
    (tmp_path / "compose.yml").write_text(COMPOSE)
    (tmp_path / "application.yml").write_text(APPLICATION)
    printed = example(PAGE, "--broker compose.yml").run(tmp_path, exit_code=1)
    assert "error single-replica" in printed and "warning offset-reset" in printed


def test_clients_are_judged_against_a_live_cluster(bootstrap, tmp_path):
    (tmp_path / "billing.env").write_text("KAFKA_ENABLE_IDEMPOTENCE=true\n")
    (tmp_path / "shop.properties").write_text("acks=all\n")
    block = example(PAGE, "audit -b").replacing({"localhost:9092": bootstrap})
    printed = block.run(tmp_path, exit_code=1)
    assert "1 broker of Floodmark" in printed
    assert "mixed-key-hashes" in printed and "default of java 2.8" in printed


def test_a_running_cluster_passes_and_the_json_has_the_keys_of_the_manual(bootstrap, tmp_path):
    block = example(PAGE, "--report verify.html").replacing(
        {"localhost:9092": bootstrap, "--duration 300": "--duration 1 --json"}
    )
    result = json.loads(block.run(tmp_path))
    assert result["verdict"] == "pass" and (tmp_path / "verify.html").stat().st_size
    tables = *rows(PAGE, "Anomaly"), *rows("docs/reference/formats.md", "Key", "Meaning")
    listed = {name for row in tables for name in names_in(row[0])}
    assert result.keys() == {"verdict", "acknowledged", "failed", "aborted", "unknown", *listed}


def test_a_queue_passes(brisk_broker, tmp_path):
    shorter = "--duration 1 --rate 50 --group-set share.redelivery.backoff.ms=0"
    changes = {"localhost:9092": brisk_broker.bootstrap, "--duration 120": shorter}
    assert "PASS. Every acknowledged job" in example(PAGE, "--queue").replacing(changes).run(
        tmp_path
    )


def test_a_power_cut_loses_messages_when_relaxed(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # For the logs that a failed run keeps.
    # This seed's first fault cuts the power of every broker.
    shorter = {"--chaos": "--chaos --seed 32 --duration 3 --rate 200 --json"}
    block = example(PAGE, "durability=relaxed").replacing(shorter)
    assert json.loads(block.run(tmp_path, exit_code=1))["lost"] > 0
