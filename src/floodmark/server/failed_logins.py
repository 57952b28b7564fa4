"""Counts every failed handshake and login, and logs only as many as cannot flood the log."""

import collections
import logging

from floodmark.runtime.environment import Environment
from floodmark.runtime.meters import LoginMethod
from floodmark.server.session import Session

logger = logging.getLogger(__name__)

#: Lines in the log each minute, so that a flood of one cause does not hide the others.
_LINES_PER_CAUSE_MAX = 10
_CAUSES_MAX = 50


class FailedLogins:
    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._minute_end = 0.0
        self._lines: collections.Counter[str] = collections.Counter()

    def report(self, method: LoginMethod, session: Session, cause: object) -> None:
        self._environment.meters.failed_logins[method] += 1
        if (now := self._environment.clock.monotonic()) >= self._minute_end:
            self._minute_end = now + 60
            self._lines.clear()
        lines, text = self._lines, str(cause)
        if lines[text] < _LINES_PER_CAUSE_MAX and (text in lines or len(lines) < _CAUSES_MAX):
            lines[text] += 1
            is_last = lines[text] == _LINES_PER_CAUSE_MAX
            logger.warning(
                "Refused %s on the %s listener: %s%s",
                *(session.host, session.listener, text),
                ". More like it are only counted, for up to a minute" if is_last else "",
            )
