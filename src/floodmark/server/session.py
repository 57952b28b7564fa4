"""Who is at the other end of a connection, and by which listener they came."""

from dataclasses import dataclass

ANONYMOUS = "User:ANONYMOUS"


@dataclass(frozen=True, slots=True)
class Session:
    listener: str
    #: The client's IP address.
    host: str
    principal: str = ANONYMOUS
