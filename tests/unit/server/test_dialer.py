"""A refused login at another broker is logged once in a while, and then forgotten."""

import gc
import weakref
from types import SimpleNamespace

from floodmark.security.client import ClientIdentity, Dialer, LoginFailed


class Address:
    """Unlike a tuple, it can be watched with a weak reference."""


def test_each_address_is_logged_once_a_minute_and_is_not_kept_for_longer(caplog):
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    dialer = Dialer(SimpleNamespace(clock=clock), ClientIdentity())
    gone, staying = Address(), Address()
    for _ in range(3):
        dialer._report(gone, LoginFailed())
        dialer._report(staying, LoginFailed())
    assert len(caplog.records) == 2

    clock.monotonic = lambda: 60.0
    dialer._report(staying, LoginFailed())
    assert len(caplog.records) == 3

    for record in caplog.records:
        record.args = ()
    watched = weakref.ref(gone)
    del gone
    gc.collect()
    assert watched() is None
