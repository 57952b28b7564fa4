"""A group's settings, and the broker's defaults and bounds for them."""

import random

import pytest

from floodmark.config import GROUP_SETTINGS, GroupSettings, SettingError, StaticSettings
from floodmark.config.group import BOUNDED, HEARTBEATS_AND_SESSIONS, bound_names, reset_duration_ms
from floodmark.config.validation import validate_group_overrides

SESSION, HEARTBEAT = "consumer.session.timeout.ms", "consumer.heartbeat.interval.ms"
TIMERS = [name for name in BOUNDED if name.endswith(("timeout.ms", "interval.ms"))]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({f"group.{SESSION}": "6000"}, "below group.consumer.min.session.timeout.ms=45000"),
        ({bound_names(HEARTBEAT)[1]: "4000"}, "above group.consumer.max.heartbeat"),
        ({f"group.{SESSION}": "5000", bound_names(SESSION)[0]: "1"}, "every member would time out"),
        ({"group.consumer.assignors": "com.example.Assignor"}, "use uniform or range"),
        ({"group.share.record.lock.duration.ms": "1000"}, "below group.share.min.record.lock"),
        ({"group.share.max.delivery.count.limit": "26"}, "use 25 or less"),
        ({"share.auto.offset.reset": "latest"}, "it can only be set on a group"),
    ],
)
def test_a_broker_does_not_start_with_defaults_that_no_group_could_have(flags, expected):
    with pytest.raises(SettingError, match=expected):
        StaticSettings.load(flags=flags)


def any_broker(rng):
    while True:
        flags = {}
        for name in TIMERS:
            least, most = bound_names(name)
            values = sorted(rng.choices(range(1, 10), k=3))
            flags |= dict(zip((least, f"group.{name}", most), map(str, values), strict=True))
        if all(flags[f"group.{a}"] < flags[f"group.{b}"] for a, b in HEARTBEATS_AND_SESSIONS):
            return StaticSettings.load(flags=flags)


@pytest.mark.parametrize("seed", range(10))
def test_what_any_broker_stored_is_read_as_something_that_this_one_would_accept(seed):
    rng = random.Random(seed)
    static = any_broker(rng)
    broker, defaults = static.broker(), static.group({})
    for _ in range(20):
        stored = {name: str(rng.randint(1, 9)) for name in TIMERS if rng.random() < 0.6}
        settings = static.group(stored)
        read = {name: str(getattr(settings, GROUP_SETTINGS[name].attribute)) for name in TIMERS}
        validate_group_overrides(read, broker, defaults)
        try:
            validate_group_overrides(stored, broker, defaults)
        except SettingError:
            assert not stored.items() <= read.items()
        else:
            assert stored.items() <= read.items()


def test_a_stored_name_from_a_later_release_is_passed_over():
    assert StaticSettings.load().group({"streams.session.timeout.ms": "x"}) == GroupSettings()


def test_a_queue_skips_drops_and_hurries_nothing_by_default():
    settings = StaticSettings.load().group({})
    assert settings.share_auto_offset_reset == "earliest"
    assert settings.share_isolation_level == "read_committed"
    assert settings.share_redelivery_backoff_ms == 1000
    assert settings.errors_deadletterqueue_copy_record_enable


@pytest.mark.parametrize(
    ("duration", "expected_ms"),
    [("PT0S", 0), ("p2dt3h4m5,25s", 183_845_250), ("PT1H-30M", 1_800_000), ("-PT-1.5S", 1500)],
)
def test_a_duration_is_read_as_java_reads_it(duration, expected_ms):
    assert reset_duration_ms(f"by_duration:{duration}") == expected_ms


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("share.auto.offset.reset", text) for text in ("", "none", "EARLIEST", "by_duration")),
        *(
            ("share.auto.offset.reset", f"by_duration:{duration}")
            for duration in ("", "P", "P1DT", "P1W", "PT1.5H", "-PT1S", "PT-0.0001S", "3600")
        ),
        *(("errors.deadletterqueue.topic.name", text) for text in ("__x", "a b", "x" * 250)),
        ("share.delivery.count.limit", "11"),
        ("share.partition.max.record.locks", "4001"),
        ("share.redelivery.backoff.ms", "-1"),
    ],
)
def test_a_value_that_a_queue_could_not_use_is_refused(name, text):
    static = StaticSettings.load()
    with pytest.raises(SettingError, match=name):
        validate_group_overrides({name: text}, static.broker(), static.group({}))
