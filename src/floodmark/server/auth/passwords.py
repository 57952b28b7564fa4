"""Checks passwords against the salted hashes in the store.

A name that is no user's gets a decoy, which looks and costs the same and matches no password.
"""

import asyncio
import base64
import hashlib
import hmac

from floodmark.cluster.records import User
from floodmark.cluster.view import ClusterView
from floodmark.runtime.environment import Environment
from floodmark.security import scram
from floodmark.security.scram import Credential
from floodmark.server.auth.users import ITERATIONS, RESERVED_NAMES

#: One thread, so that a flood of guesses takes one core at most. Guesses wait their turn.
_THREADS = 1


class Passwords:
    def __init__(self, environment: Environment, view: ClusterView) -> None:
        self._view = view
        self._workers = environment.workers("passwords", _THREADS)
        self._turns = asyncio.Semaphore(_THREADS)

    async def check(self, user: str, password: str) -> str | None:
        """The user's principal, if the password is theirs. A caller that gives up costs nothing."""
        await self._turns.acquire()
        held = self.credential(user)
        mechanism, salt = scram.MECHANISMS[held.mechanism], base64.b64decode(held.salt)
        hashing = self._workers.run(lambda: mechanism.salted(password, salt, held.iterations))
        hashing.add_done_callback(lambda _: self._turns.release())
        given = mechanism.credential(await asyncio.shield(hashing), salt, held.iterations)
        is_right = hmac.compare_digest(given.stored_key, self.credential(user).stored_key)
        # HMAC pads its key with zeros, so the password with a NUL after it has the same hash.
        return f"User:{user}" if is_right and "\0" not in password else None

    def credential(self, user: str, mechanism: str | None = None) -> Credential:
        """Without a mechanism, whichever the user has."""
        decoy = self._decoy(user, mechanism)
        known = None if user in RESERVED_NAMES else self._view.image.users.get(user)
        return _credential_of(known, mechanism) or decoy

    async def close(self) -> None:
        await self._workers.close()

    def _decoy(self, user: str, mechanism: str | None) -> Credential:
        image = self._view.image
        model = _credential_of(next(iter(image.users.values()), None), mechanism)
        name = model.mechanism if model else mechanism or next(iter(scram.MECHANISMS))
        # The same on every broker and after a restart, like a real salt, and known to no client.
        secret = image.nodes[min(image.nodes)].directory_id if image.nodes else ""
        seed = hashlib.shake_256(f"{secret} {name} {user}".encode(errors="surrogatepass"))
        salt = seed.digest(len(base64.b64decode(model.salt)) if model else scram.SALT_BYTES)
        key = scram.to_base64(bytes(scram.MECHANISMS[name].key_bytes))
        iterations = model.iterations if model else ITERATIONS
        return Credential(name, iterations, scram.to_base64(salt), key, key)


def _credential_of(user: User | None, mechanism: str | None) -> Credential | None:
    credentials = user.credentials if user else ()
    return next((each for each in credentials if mechanism in (None, each.mechanism)), None)
