"""One play of a story on one broker: what it was asked, and what it answered."""

import contextlib
import itertools
import struct
from typing import NamedTuple

from floodmark.protocol import framing
from floodmark.testing.wire import Connection, HungUp
from tests.conformance.answers.normal_form import UNKNOWN_ID, Normalizer
from tests.integration.wire.driver import SET, TOPIC, Driver, now_ms
from tests.support import wait_until

CLOSED = "<connection closed>"
NO_REPLY = "<no reply>"
#: The time of the records that stories write: the same for both brokers, and clearly not now.
THEN = now_ms() - 600_000
BARRIER_TOPIC = "__barrier"

_SILENCE_S = 3
_barriers = itertools.count(10**9)


class Exchange(NamedTuple):
    api: str
    version: int
    case: str
    request: object
    answer: object


def api_name(request_type):
    return request_type.__name__.removesuffix("Request")


class Talk(Driver):
    """Only what goes through `ask` is compared. The driver's own methods set the scene."""

    def __init__(self, broker, prefix, versions):
        super().__init__(broker.bootstrap)
        self.transcript = []
        self.bootstrap = broker.bootstrap
        self._prefix = prefix
        self._versions = versions
        self._normalizer = Normalizer(prefix, broker.port, self.topic_ids)
        self._side_connections = contextlib.ExitStack()

    def close(self):
        self._side_connections.close()
        super().close()

    def closes(self, connection):
        """When the play ends."""
        return self._side_connections.enter_context(connection)

    def name(self, short):
        """A name that is this play's own, and the same on both brokers."""
        return self._prefix + short

    def topic(self, short="topic", partitions=1, settings=None):
        return self.create(self.name(short), partitions, settings)

    def id_of(self, topic):
        return self.topic_ids.get(topic, UNKNOWN_ID)

    def version(self, request_type):
        return self._versions[request_type.API_KEY]

    def limit(self, request_type, version):
        """Use no later version in the rest of this play."""
        key = request_type.API_KEY
        self._versions = self._versions | {key: min(self._versions[key], version)}

    def ask(self, case, request, *, until=None):
        """Record the answer and return it, or None if the broker hangs up.

        With `until`, ask again for as long as the broker is on its way to its final answer.
        """
        if until is None:
            return self.ask_later(case, request, self)()

        def final():
            response = self.call(request, self.version(request))
            return until(response) and response

        response = wait_until(final, what=f"the final answer to {case!r}")
        return self._record(case, request, self.version(request), response)

    def ask_later(self, case, request, connection=None):
        """Send a request that blocks, on a connection of its own. Call the result to go on."""
        connection = connection or self._side_connections.enter_context(Connection(self.bootstrap))
        connection.send(request, self.version(request))

        def finish():
            try:
                response = connection.receive()
            except HungUp:
                response = None
                connection.socket.close()
                Connection.__init__(connection, self.bootstrap)
            return self._record(case, request, self.version(request), response)

        return finish

    def ask_in_bytes(self, case, request_type, version, body):
        """For a version that has no codec. The answer, if any, is read as the oldest version."""
        frame = struct.pack(">hhih", request_type.API_KEY, version, 1, 0) + body
        with Connection(self.bootstrap) as connection:
            connection.send_bytes(struct.pack(">i", len(frame)) + frame)
            response, kind = None, request_type.RESPONSE
            if not connection.hung_up():
                frame = connection.receive_frame()
                _, response = framing.read_response(kind, kind.VERSIONS[0], frame)
        self._record(case, request_type(), version, response)

    def ask_without_reply(self, case, request):
        """Record whether the connection outlives a request that gets no answer."""
        with Driver(self.bootstrap) as connection:
            connection.send(request, self.version(request), expect_reply=False)
            try:
                connection.metadata([])
                answer = NO_REPLY
            except HungUp:
                answer = CLOSED
        self._note(case, request, self.version(request), answer)

    def ask_in_vain(self, case, request):
        """For a request that a broker may leave unanswered for good."""
        with Connection(self.bootstrap) as connection:
            connection.send(request, self.version(request))
            if connection.has_reply(_SILENCE_S):
                self._record(case, request, self.version(request), connection.receive())
            else:
                self._note(case, request, self.version(request), NO_REPLY)

    def compare(self, case, request, response):
        """For an exchange that the story has made by itself."""
        return self._record(case, request, self.version(request), response)

    def settle(self):
        """Kafka acknowledges a change to the metadata before its broker has applied it.

        It applies them in order, so once a second change shows, all of the first has been done.
        """
        for value in map(str, itertools.islice(_barriers, 2)):
            self.alter(TOPIC, BARRIER_TOPIC, ("retention.ms", SET, value))
            self.wait_for_setting(TOPIC, BARRIER_TOPIC, "retention.ms", value)

    def _record(self, case, request, version, response):
        answer = CLOSED if response is None else self._normalizer.answer(request, response)
        self._note(case, request, version, answer)
        return response

    def _note(self, case, request, version, answer):
        self.transcript.append(Exchange(api_name(type(request)), version, case, request, answer))
