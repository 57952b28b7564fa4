"""SaslHandshake v0-1, once a connection's principal is settled. Logins are in server/login.py."""

from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.sasl_handshake import SaslHandshakeRequest, SaslHandshakeResponse
from floodmark.server.access import ANYONE
from floodmark.server.api import Api, Call


def handle(call: Call, request: SaslHandshakeRequest) -> SaslHandshakeResponse:
    return SaslHandshakeResponse(ErrorCode.ILLEGAL_SASL_STATE)


API = Api(SaslHandshakeRequest, range(0, 2), handle, ANYONE)
