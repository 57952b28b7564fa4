"""Starting a broker from a file, the environment and flags."""

from pathlib import Path

import pytest

from floodmark.metadata.settings import (
    BrokerSettings,
    Endpoint,
    SettingError,
    StaticSettings,
    TopicSettings,
    parse_endpoint,
)


def load(text, **sources):
    return StaticSettings.load(text.encode(), "server.properties", **sources)


def test_nothing_set_gives_the_defaults():
    static = StaticSettings.load()
    assert (static.broker(), static.topic({})) == (BrokerSettings(), TopicSettings())
    [listener] = static.listeners()
    assert (listener.endpoint, listener.advertised) == (Endpoint("localhost", 9092), None)
    assert static.notices == []


def test_kafkas_stock_file_loads_with_one_notice():
    static = load(Path(__file__).with_name("kafka-4.properties").read_text())
    [listener] = static.listeners()
    assert (listener.endpoint, listener.advertised) == (("", 9092), ("localhost", 9092))
    [notice] = static.notices
    assert "num.io.threads" in notice
    assert "the CONTROLLER listener" in notice
    assert "log.retention.hours" not in notice


def test_a_stronger_source_wins_under_any_name():
    static = load(
        "log.retention.ms=1\nnum.partitions=2\nlog.dirs=a,b\nnode.id=4",
        environment={"FLOODMARK_NUM_PARTITIONS": "3", "FLOODMARK_LOG_RETENTION_MINUTES": "5"},
        flags={"log.retention.hours": "2", "log.dir": "c", "broker.id": "7"},
    )
    broker = static.broker()
    assert (broker.num_partitions, broker.log_dirs, broker.node_id) == (3, "c", 7)
    assert static.topic({}).retention_ms == broker.log_retention_ms == 7_200_000


def test_the_finest_unit_wins_within_a_source():
    assert load("log.retention.minutes=1\nlog.retention.hours=1").topic({}).retention_ms == 60_000
    assert load("log.retention.hours=-1").topic({}).retention_ms == -1


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "latin-1"]
)
def test_files_as_editors_save_them(encoding, newline):
    lines = [
        " Broker.Rack = Zürich\xa0",
        "\xa0# note",
        "durability: RELAXED ",
        "log.dirs=/a\\",
        "b",
    ]
    broker = StaticSettings.load(newline.join(lines).encode(encoding)).broker()
    assert (broker.broker_rack, broker.durability, broker.log_dirs) == ("Zürich", "relaxed", "/ab")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#\nnum.partition=3", r"line 2\); did you mean num.partitions\?"),
        ("retention.ms=3", "did you mean log.retention.ms"),
        ("num.partitions=0", r"num.partitions=0 \(server.properties, line 1\): use 1 or more"),
        ("num.partitions=2147483648", "2147483647 or less"),
        ("num.partitions=", "whole number"),
        ("num.partitions=3 # three", "comment"),
        ("log.segment.bytes=1GB", "whole number of bytes"),
        ("log.roll.hours=0", "use 1 or more"),
        ('log.dirs="/data"', "quotes"),
        ("log.dirs=a,b", "one directory"),
        ("log.dirs=C:\\users", "line 1.*backslash"),
        ("log.dirs=C:\\temp", "backslash"),
        ("delete.topic.enable=yes", "true or false"),
        ("node.id=1\nbroker.id=2", "differs from node.id"),
        ("group.max.session.timeout.ms=10", "no consumer could join"),
        ("http.listener=9080", "HOST:PORT"),
        ("listeners=localhost:9092", "PLAINTEXT://HOST:PORT"),
        ("listeners=", "add a listener"),
        ("listeners=SSL://:9092", "needs one certificate"),
        ("listeners=A://:9092", "listener.security.protocol.map"),
        ("listener.security.protocol.map=PLAINTEXT:SSL\nlisteners=PLAINTEXT://:1", "certificate"),
        ("listeners=PLAINTEXT://:1,PLAINTEXT://:2", "a name of its own"),
        ("advertised.listeners=PLAINTEXT://0.0.0.0:9092", "clients can connect"),
        ("advertised.listeners=PLAINTEXT://[::]:9092", "clients can connect"),
        ("advertised.listeners=PLAINTEXT://host:0", "clients can connect"),
        ("security.inter.broker.protocol=SSL", "no SSL listener"),
        ("PK\3\4\0\0", "not text"),
    ],
)
def test_a_bad_setting_names_its_remedy(text, expected):
    with pytest.raises(SettingError, match=expected):
        load(text)


@pytest.mark.parametrize(
    "name",
    [
        "ssl.key.password",
        "listener.name.a.plain.sasl.jaas.config",
        "sll.key.password",
        "ssl.keystore.password",
    ],
)
def test_a_security_setting_stops_the_start_and_stays_secret(name):
    with pytest.raises(SettingError, match=name) as refused:
        load(f"{name}=hunter2")
    assert "hunter2" not in str(refused.value)


def test_a_security_setting_in_the_environment_stops_the_start():
    with pytest.raises(SettingError, match="FLOODMARK_SSL_KEY_PASSWORD"):
        load("", environment={"FLOODMARK_SSL_KEY_PASSWORD": "hunter2"})


def test_security_that_is_switched_off_is_only_noticed():
    [notice] = load("connections.max.reauth.ms=0\nauthorizer.class.name=").notices
    assert "connections.max.reauth.ms" in notice


def test_unknown_variables_are_only_noticed():
    environment = {"FLOODMARK_PORT": "tcp://x:1", "FLOODMARK_NUM_PARTITION": "2", "HOME": "/"}
    [notice] = load("", environment=environment).notices
    assert "FLOODMARK_PORT" in notice
    assert "did you mean FLOODMARK_NUM_PARTITIONS?" in notice


def test_a_repeated_setting_is_noticed():
    static = load("durability=strict\ndurability=relaxed")
    assert static.broker().durability == "relaxed"
    assert "line 2" in static.notices[0]


def test_a_listener_may_have_any_name_that_maps_to_plaintext():
    text = "listeners=inner://[::1]:0\nlistener.security.protocol.map=INNER:PLAINTEXT"
    static = load(text, flags={"http.listener": "OFF"})
    assert static.listeners()[0].endpoint == Endpoint("::1", 0)
    assert static.broker().http_endpoint is None


@pytest.mark.parametrize("text", ["localhost:9092", "[::1]:0", ":65535", "10.0.0.1:1"])
def test_endpoints_print_as_they_are_written(text):
    assert str(parse_endpoint(text)) == text


@pytest.mark.parametrize("text", ["", "host", "::1:9092", "host:65536", "host:-1", "a b:1", "[]:1"])
def test_malformed_endpoints_are_refused(text):
    with pytest.raises(SettingError, match="HOST:PORT"):
        parse_endpoint(text)
