"""The TLS contexts of a listener. Renewed files take effect; broken ones leave the old in place."""

import asyncio
import contextlib
import logging
import ssl
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from floodmark.config import BrokerSettings, SettingError
from floodmark.config.syntax import apply_rules, parse_rules
from floodmark.runtime.environment import Environment
from floodmark.security.pem import Pem, load_authorities, load_identity
from floodmark.server.auth.subjects import subject_of

logger = logging.getLogger(__name__)

RENEWAL_INTERVAL_S = 2.0

_VERIFY_MODES = {
    "none": ssl.CERT_NONE,
    "requested": ssl.CERT_OPTIONAL,
    "required": ssl.CERT_REQUIRED,
}


class _Material(NamedTuple):
    key: Pem
    chain: Pem
    authorities: Pem | None


class Tls:
    """Raises `SettingError` if the key or a certificate cannot be used."""

    def __init__(
        self, name: str, settings: BrokerSettings, client_auth: str, *, dials: bool = False
    ) -> None:
        self.name = name
        self.rules = parse_rules(settings.ssl_principal_mapping_rules)
        self._settings = settings
        self._client_auth = client_auth
        self._dials = dials
        self._material = self._read()
        self._complaint = ""
        #: For connections that come in, and for those to other brokers.
        self.server, self.client = self._contexts(self._material)
        #: When clients will begin to refuse it, in seconds since 1970.
        self.expires_at_s = _expiry_of(self._material)

    @property
    def own_name(self) -> str | None:
        """The user that its certificate stands for."""
        certificate = ssl.PEM_cert_to_DER_cert(self._material.chain.blocks("CERTIFICATE")[0])
        try:
            return apply_rules(self.rules, subject_of(certificate))
        except ValueError:
            return None

    def lasting_context(self) -> ssl.SSLContext:
        """For a server that is given its context once. It shows the newest certificate."""

        def switch(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
            connection.context = self.server

        context, _ = self._contexts(self._material)
        context.sni_callback = switch
        return context

    def renew(self) -> None:
        """Blocks on files."""
        try:
            if (material := self._read()) != self._material:
                self.server, self.client = self._contexts(material)
                self._material, self.expires_at_s = material, _expiry_of(material)
                logger.info("Loaded the changed certificates of %s", self.name)
            self._complaint = ""
        except (SettingError, OSError) as error:
            if str(error) != self._complaint:
                self._complaint = str(error)
                logger.warning("%s keeps the certificates that it had. %s", self.name, error)

    def _read(self) -> _Material:
        settings, authorities = self._settings, None
        if settings.ssl_keystore_location:
            key = chain = Pem.read("ssl.keystore.location", settings.ssl_keystore_location)
        else:
            key = Pem("ssl.keystore.key", settings.ssl_keystore_key or "")
            text = settings.ssl_keystore_certificate_chain or ""
            chain = Pem("ssl.keystore.certificate.chain", text)
        if settings.ssl_truststore_location:
            authorities = Pem.read("ssl.truststore.location", settings.ssl_truststore_location)
        elif settings.ssl_truststore_certificates:
            authorities = Pem("ssl.truststore.certificates", settings.ssl_truststore_certificates)
        return _Material(key, chain, authorities)

    def _contexts(self, material: _Material) -> tuple[ssl.SSLContext, ssl.SSLContext | None]:
        server = self._context(ssl.PROTOCOL_TLS_SERVER, material)
        server.verify_mode = _VERIFY_MODES[self._client_auth]
        server.options |= ssl.OP_NO_RENEGOTIATION
        if not self._dials:
            return server, None
        client = self._context(ssl.PROTOCOL_TLS_CLIENT, material)
        client.check_hostname = bool(self._settings.ssl_endpoint_identification_algorithm)
        if material.authorities is None:
            client.load_default_certs()
        return server, client

    def _context(self, side: "ssl._SSLMethod", material: _Material) -> ssl.SSLContext:
        context = ssl.SSLContext(side)
        enabled = self._settings.ssl_enabled_protocols.replace(".", "_").split(",")
        versions = [ssl.TLSVersion[name] for name in enabled]
        context.minimum_version, context.maximum_version = min(versions), max(versions)
        load_identity(context, material.key, material.chain, self._settings.ssl_key_password)
        if material.authorities:
            load_authorities(context, material.authorities)
        return context


def _expiry_of(material: _Material) -> float | None:
    """The first end among the certificate, the chain behind it, and the authority of that."""
    from cryptography import x509

    def certificates(pem: Pem | None) -> Iterator[x509.Certificate]:
        for block in pem.blocks("CERTIFICATE") if pem else ():
            # OpenSSL reads some that this library does not.
            with contextlib.suppress(ValueError, x509.InvalidVersion):
                yield x509.load_pem_x509_certificate(block.encode())

    if not (chain := list(certificates(material.chain))):
        return None
    ends = [each.not_valid_after_utc for each in chain]
    # A store may keep an expired authority beside its renewal, and others that play no part.
    with contextlib.suppress(ValueError):
        trusted = certificates(material.authorities)
        ends.append(max(c.not_valid_after_utc for c in trusted if c.subject == chain[-1].issuer))
    return min(ends).timestamp()


async def keep_renewing(environment: Environment, holders: Sequence[Tls]) -> None:
    workers = environment.workers("certificates", 1)
    try:
        while True:
            await asyncio.sleep(RENEWAL_INTERVAL_S)
            for tls in holders:
                await workers.run(tls.renew)
    finally:
        await workers.close()
