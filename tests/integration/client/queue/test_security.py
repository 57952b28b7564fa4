"""A queue's worker logs in as any other does, and says which right it lacks."""

import time

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    AdminClient,
    NewTopic,
    ResourcePatternType,
    ResourceType,
)

from floodmark.client import ConfigError, Worker
from tests.conftest import BRISK_GROUPS, SMALL_JOURNAL
from tests.integration.client.rig import Running
from tests.support import wait_until
from tests.support.issuer import Issuer
from tests.support.security import ACLS, SecuredFloodmark

pytestmark = pytest.mark.floodmark_only


@pytest.fixture(scope="module")
def issuer():
    with Issuer() as running:
        yield running


@pytest.fixture(scope="module")
def secured(tmp_path_factory, issuer):
    """Alice may read one topic, and the groups whose names begin with hers."""
    settings = BRISK_GROUPS | SMALL_JOURNAL | ACLS | issuer.broker_settings()
    settings["sasl.enabled.mechanisms"] = "PLAIN,SCRAM-SHA-512,OAUTHBEARER"
    with SecuredFloodmark(tmp_path_factory.mktemp("secured"), settings) as broker:
        admin = AdminClient(broker.client_settings())
        admin.create_topics([NewTopic("jobs", 1)])["jobs"].result()
        read = "User:alice", "*", AclOperation.READ, AclPermissionType.ALLOW
        rights = [
            AclBinding(kind, name, ResourcePatternType.PREFIXED, *read)
            for kind, name in ((ResourceType.TOPIC, "jobs"), (ResourceType.GROUP, "alice"))
        ]
        for answer in admin.create_acls(rights).values():
            answer.result()
        producer = Producer(broker.client_settings())
        producer.produce("jobs", b"job")
        assert producer.flush(30) == 0
        del admin, producer
        yield broker


def start(config, group, handler=print):
    options = {"group": group, "topics": ["jobs"], "handler": handler, "config": config}
    return Running(Worker(config["bootstrap.servers"], queue=True, **options))


@pytest.mark.parametrize("way", ["SSL", "SCRAM-SHA-512", "PLAIN", "oidc", "oauth_cb"])
def test_read_on_the_group_and_topic_is_enough_under_each_login(secured, issuer, way):
    config = secured.client_settings("SSL" if way == "SSL" else "SASL_SSL", "alice", way)
    if way == "oidc":
        config |= issuer.librdkafka("alice")
    elif way == "oauth_cb":
        config["sasl.mechanism"] = "OAUTHBEARER"
        config["oauth_cb"] = lambda _: (issuer.token("alice"), time.time() + 600)
    seen = []
    running = start(config, f"alice-{way}", seen.append)
    wait_until(lambda: seen or running.error)
    running.stop()


def test_a_group_that_may_not_be_read_is_named(secured):
    error = start(secured.client_settings(user="alice"), "bobs").end()
    assert isinstance(error, ConfigError) and "group 'bobs'. Allow Read" in str(error)
