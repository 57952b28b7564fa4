"""SaslAuthenticate v0-2, once a connection's principal is settled. See server/login.py."""

from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.sasl_authenticate import (
    SaslAuthenticateRequest,
    SaslAuthenticateResponse,
)
from floodmark.server.access import ANYONE
from floodmark.server.api import Api, Call


def handle(call: Call, request: SaslAuthenticateRequest) -> SaslAuthenticateResponse:
    reason = "This connection has logged in already, or its listener does not use SASL."
    return SaslAuthenticateResponse(ErrorCode.ILLEGAL_SASL_STATE, reason)


API = Api(SaslAuthenticateRequest, range(0, 3), handle, ANYONE)
