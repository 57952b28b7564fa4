"""SCRAM (RFC 5802) as Kafka speaks it: no channel binding, and passwords as plain UTF-8."""

import base64
import contextlib
import hashlib
import hmac
import re
from collections.abc import Callable
from typing import NamedTuple

ITERATIONS_MIN, ITERATIONS_MAX = 4096, 16384
SALT_BYTES = 24

RandomBytes = Callable[[int], bytes]

_NONCE = r"[\x21-\x2b\x2d-\x7e]+"
_NAME = r"(?:[^\0=,]|=2C|=3D)+"
_BASE64 = r"(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"
_EXTENSIONS = r"(?:,[A-Za-z]+=[^,]*)*"
_CLIENT_FIRST = re.compile(rf"([ny],(?:a=({_NAME}))?,)(n=({_NAME}),r=({_NONCE})({_EXTENSIONS}))")
_SERVER_FIRST = re.compile(rf"r=({_NONCE}),s=({_BASE64}),i=([0-9]{{1,9}}){_EXTENSIONS}")
_CLIENT_FINAL = re.compile(rf"(c=({_BASE64}),r=({_NONCE}){_EXTENSIONS}),p=({_BASE64})")


class Refused(Exception):
    """A login has failed. The message is for the log, and holds nothing that was sent."""


class InvalidToken(Refused):
    """RFC 7628 has the client told so in a challenge, before the login fails."""


class Undecided(Refused):
    """The broker cannot judge the login yet. It only hangs up, since clients then try again."""


class Credential(NamedTuple):
    """What SCRAM keeps of a password, in base64. The password cannot be had from it."""

    mechanism: str
    iterations: int
    salt: str
    stored_key: str
    server_key: str


class Mechanism(NamedTuple):
    name: str
    #: Its number in Kafka's protocol.
    code: int
    hash_name: str

    @property
    def key_bytes(self) -> int:
        return hashlib.new(self.hash_name).digest_size

    def salted(self, password: str, salt: bytes, iterations: int) -> bytes:
        """Slow on purpose, so keep it off the event loop."""
        encoded = password.encode(errors="surrogatepass")
        return hashlib.pbkdf2_hmac(self.hash_name, encoded, salt, iterations)

    def credential(self, salted: bytes, salt: bytes, iterations: int) -> Credential:
        stored_key = self.digest(self.sign(salted, b"Client Key"))
        keys = salt, stored_key, self.sign(salted, b"Server Key")
        return Credential(self.name, iterations, *map(to_base64, keys))

    def sign(self, key: bytes, message: bytes) -> bytes:
        return hmac.digest(key, message, self.hash_name)

    def digest(self, data: bytes) -> bytes:
        return hashlib.new(self.hash_name, data).digest()


MECHANISMS = {
    "SCRAM-SHA-256": Mechanism("SCRAM-SHA-256", 1, "sha256"),
    "SCRAM-SHA-512": Mechanism("SCRAM-SHA-512", 2, "sha512"),
}


class ScramServer:
    """`look_up` gives a credential for any name, so that an unknown user fails as late as any."""

    def __init__(
        self, mechanism: Mechanism, look_up: Callable[[str], Credential], randbytes: RandomBytes
    ) -> None:
        self._mechanism = mechanism
        self._look_up = look_up
        self._nonce = _nonce(randbytes)
        self.user = ""
        self._header = self._transcript = ""

    def challenge(self, client_first: bytes) -> bytes:
        found = _parse(_CLIENT_FIRST, client_first)
        self._header, acting_as, bare, name, nonce, extensions = found.groups()
        self.user = name.replace("=2C", ",").replace("=3D", "=")
        if acting_as not in (None, name):
            raise Refused("it asked to act as another user")
        if ",tokenauth=true" in extensions.lower():
            raise Refused("delegation tokens are not supported")
        credential = self._look_up(self.user)
        self._nonce = nonce + self._nonce
        server_first = f"r={self._nonce},s={credential.salt},i={credential.iterations}"
        self._transcript = f"{bare},{server_first}"
        return server_first.encode()

    def verify(self, client_final: bytes) -> bytes:
        unproved, binding, nonce, proof = _parse(_CLIENT_FINAL, client_final).groups()
        # librdkafka before 2.6.1 puts its own nonce in front a second time.
        if not nonce.endswith(self._nonce) or binding != to_base64(self._header.encode()):
            raise Refused("its last message did not belong to its first")
        # Looked up again, since the password may have been withdrawn meanwhile.
        mechanism, credential = self._mechanism, self._look_up(self.user)
        transcript = f"{self._transcript},{unproved}".encode()
        stored_key = base64.b64decode(credential.stored_key)
        client_key = _xor(base64.b64decode(proof), mechanism.sign(stored_key, transcript))
        if not hmac.compare_digest(mechanism.digest(client_key), stored_key):
            raise Refused("wrong user or password")
        signature = mechanism.sign(base64.b64decode(credential.server_key), transcript)
        return f"v={to_base64(signature)}".encode()


class ScramClient:
    def __init__(self, mechanism: Mechanism, user: str, randbytes: RandomBytes) -> None:
        self._mechanism = mechanism
        self._nonce = _nonce(randbytes)
        name = user.replace("=", "=3D").replace(",", "=2C")
        self._transcript = f"n={name},r={self._nonce}"
        self.first = f"n,,{self._transcript}".encode()
        self._expected = b""

    def read_challenge(self, server_first: bytes) -> tuple[bytes, int]:
        """The salt and the iterations. An impostor may not choose a hash that is easy to guess."""
        found = _parse(_SERVER_FIRST, server_first)
        nonce, salt, iterations = found[1], base64.b64decode(found[2]), int(found[3])
        if not nonce.startswith(self._nonce) or not ITERATIONS_MIN <= iterations <= ITERATIONS_MAX:
            raise Refused("the broker's challenge is not acceptable")
        self._nonce = nonce
        self._transcript += f",{found[0]}"
        return salt, iterations

    def prove(self, salted: bytes) -> bytes:
        mechanism, unproved = self._mechanism, f"c=biws,r={self._nonce}"
        transcript = f"{self._transcript},{unproved}".encode()
        client_key = mechanism.sign(salted, b"Client Key")
        proof = _xor(client_key, mechanism.sign(mechanism.digest(client_key), transcript))
        signature = mechanism.sign(mechanism.sign(salted, b"Server Key"), transcript)
        self._expected = f"v={to_base64(signature)}".encode()
        return f"{unproved},p={to_base64(proof)}".encode()

    def check_server(self, server_final: bytes) -> None:
        signature = server_final.partition(b",")[0]
        if not self._expected or not hmac.compare_digest(signature, self._expected):
            raise Refused("the broker could not prove that it knows this user")


def to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _nonce(randbytes: RandomBytes) -> str:
    return randbytes(18).hex()


def _parse(form: re.Pattern[str], message: bytes) -> re.Match[str]:
    with contextlib.suppress(UnicodeDecodeError):
        if found := form.fullmatch(message.decode()):
            return found
    raise Refused("a SCRAM message was malformed")


def _xor(left: bytes, right: bytes) -> bytes:
    if len(left) != len(right):
        raise Refused("a SCRAM message was malformed")
    return bytes(a ^ b for a, b in zip(left, right, strict=True))
