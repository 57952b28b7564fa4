"""The public surface is what surface.txt says, and the pin tells a break from an addition."""

import click
import pytest

from tests.compatibility import pin, surface
from tests.compatibility.declared import command_lines, python_lines

pytestmark = pytest.mark.floodmark_only


def test_all_that_is_pinned_is_there_and_all_that_is_there_is_pinned(tmp_path):
    pinned, present = surface.pinned(), surface.present(tmp_path)
    if broken := pin.breaks(pinned, present):
        pytest.fail("\n  ".join([surface.BROKEN, *broken]), pytrace=False)
    if added := pin.additions(pinned, present):
        advice = (
            "This is public for good once it is released. If you mean that, run `make surface`."
        )
        pytest.fail("\n  ".join([advice, *added]), pytrace=False)


def released(topic, value, key=None, *, timeout=5): ...


async def made_async(topic, value, key=None, *, timeout=5): ...


def signature(function):
    return list(python_lines("send", function))


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        (lambda topic, value, key=None: 0, "send() timeout is gone"),
        (lambda topic, body, key=None, *, timeout=5: 0, "send() value is gone"),
        (lambda value, topic, key=None, *, timeout=5: 0, "send() topic no longer has: position 1"),
        (lambda topic, value, *, key=None, timeout=5: 0, "send() key no longer has: position 3"),
        (lambda topic, value, key=None, *, timeout=9: 0, "send() timeout no longer has: default 5"),
        (lambda topic, value, key=None, *, timeout=5, acks: 0, "send() acks is now required"),
        (made_async, "send() no longer has: plain"),
    ],
)
def test_a_change_that_could_fail_a_caller_is_a_break(changed, complaint):
    assert complaint in pin.breaks(signature(released), signature(changed))


@pytest.mark.parametrize(
    ("changed", "addition"),
    [
        (lambda topic, value, key=None, *, timeout=5, acks=1: 0, "send() acks: keyword; default 1"),
        (lambda topic, value=None, key=None, *, timeout=5: 0, "send() value: default None"),
        (lambda topic, value, key=None, timeout=5: 0, "send() timeout: position 4"),
    ],
)
def test_a_change_that_only_allows_more_is_an_addition(changed, addition):
    assert pin.breaks(signature(released), signature(changed)) == []
    assert pin.additions(signature(released), signature(changed)) == [addition]


def test_a_flag_may_take_more_but_not_less():
    def taking(kind):
        command = click.Command("run", params=[click.Option(["--n"], type=kind)])
        return list(command_lines("run", command))

    assert pin.breaks(taking(click.IntRange(1, 9)), taking(click.IntRange(0))) == []
    assert pin.breaks(taking(click.IntRange(1, 9)), taking(click.IntRange(1, 8)))
    assert pin.breaks(taking(click.IntRange(1)), taking(click.IntRange(1, 8)))
    assert pin.breaks(taking(click.Choice("ab")), taking(click.Choice("abc"))) == []
    assert pin.breaks(taking(click.Choice("ab")), taking(click.Choice("a")))


def test_the_make_target_adds_lines_and_never_drops_one(tmp_path):
    path = tmp_path / "surface.txt"
    surface.extend(path, ["kafka Fetch: v4; v5"])
    surface.extend(path, ["kafka Fetch: v4; v5; v6", "http GET /"])
    whole = ["http GET /", "kafka Fetch: v4; v5", "kafka Fetch: v6"]
    assert surface.pinned(path) == whole
    with pytest.raises(SystemExit, match=r"(?s)must keep working.*no longer has: v4"):
        surface.extend(path, ["kafka Fetch: v5; v6; v7", "http GET /"])
    assert surface.pinned(path) == whole
