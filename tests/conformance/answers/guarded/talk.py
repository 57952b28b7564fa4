"""A play as the user alice, who has only the rights that the story gives her."""

import contextlib
from typing import NamedTuple

from floodmark.testing.wire import Connection
from tests.conformance.answers.talk import Talk
from tests.integration.security.acls.scene import Scene, granted
from tests.support.security import log_in


class SaslListener(NamedTuple):
    """It stands in for its broker, on whose own address everyone is a super user."""

    broker: object
    port: int
    #: Of the listener that also takes tokens.
    token_port: int

    @property
    def kind(self):
        return self.broker.kind

    @property
    def bootstrap(self):
        return f"{self.broker.host}:{self.port}"


class GuardedTalk(Talk):
    def __init__(self, listener, prefix, versions):
        # First, since Floodmark does not let a transactional id go back to an older connection.
        self.admin = Talk(listener.broker, prefix, versions)
        super().__init__(listener, prefix, versions)
        self._side_connections.enter_context(self.admin)
        assert not log_in(self, "alice").error_code
        self.admin.topic_ids = self.topic_ids
        self._token_address = f"{listener.broker.host}:{listener.token_port}"

    def scene(self, short="a"):
        return Scene(self.admin, self.name(f"{short}-"))

    def stranger(self):
        """A connection that has yet to log in."""
        return self._side_connections.enter_context(Connection(self.bootstrap))

    def stranger_with_token(self):
        return self._side_connections.enter_context(Connection(self._token_address))

    def ask_in(self, version, case, request, connection=None):
        response = (connection or self).call(request, version)
        return self._record(case, request, version, response)

    @contextlib.contextmanager
    def holding(self, acls):
        with granted(self.admin, acls) if acls else contextlib.nullcontext():
            self.admin.settle()
            yield
