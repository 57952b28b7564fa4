"""Loads keys and certificates into a TLS context, from PEM as people save and paste it.

No message shows a key.
"""

import contextlib
import re
import ssl
import textwrap
from typing import NamedTuple

from floodmark.config import SettingError
from floodmark.config.declaration import shown
from floodmark.config.sources import decode_text
from floodmark.runtime.private_files import as_file, read_key_file

_BLOCK = re.compile(r"-----BEGIN ([A-Z0-9 ]+)-----((?:(?!-----).)*)-----END \1-----", re.DOTALL)
_CIPHER_HEADER = re.compile(r"Proc-Type:\s*4,ENCRYPTED\s*DEK-Info:\s*([\w-]+,[0-9A-Fa-f]+)")


class Pem(NamedTuple):
    #: The setting that it came from, for messages.
    origin: str
    text: str

    def __repr__(self) -> str:
        return f"Pem({self.origin})"

    @classmethod
    def read(cls, setting: str, path: str) -> "Pem":
        origin = f"{setting}={shown(path)}"
        try:
            content = read_key_file(path)
        except OSError as error:
            raise SettingError(f"Cannot read {origin}: {error.strerror}.") from None
        if not content.strip():
            raise SettingError(f"Cannot use {origin}: the file is empty. Copy it again.")
        with contextlib.suppress(SettingError):
            if "-----BEGIN " in (text := decode_text(content, path)):
                return cls(origin, text)
        raise SettingError(
            f"Cannot use {origin}: it is not PEM in UTF-8. Convert a PKCS12 store with `openssl"
            " pkcs12 -in FILE -noenc -out FILE.pem`, and a JKS one to PKCS12 first, with `keytool"
            " -importkeystore`."
        )

    def blocks(self, kind: str) -> list[str]:
        """A properties file joins the lines of a value, so they are made anew."""
        blocks = []
        for label, body in _BLOCK.findall(self.text):
            if label.endswith(kind):
                lines = [f"-----BEGIN {label}-----"]
                if cipher := _CIPHER_HEADER.search(body):
                    lines += "Proc-Type: 4,ENCRYPTED", f"DEK-Info: {cipher[1]}", ""
                    body = body[cipher.end() :]
                lines += textwrap.wrap(re.sub(r"\\[nr]|[^A-Za-z0-9+/=]", "", body), 64)
                blocks.append("\n".join([*lines, f"-----END {label}-----\n"]))
        if not blocks:
            raise SettingError(
                f"Cannot use {self.origin}: it holds no whole {kind.lower()} in PEM. Add one."
            )
        return blocks


def load_identity(context: ssl.SSLContext, key: Pem, chain: Pem, password: str | None) -> None:
    private = key.blocks("PRIVATE KEY")[0]
    with as_file("".join([private, *chain.blocks("CERTIFICATE")]).encode()) as path:
        try:
            # Without a password, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(path, password=password or "")
        except (ssl.SSLError, ValueError) as error:
            reason = getattr(error, "reason", None)
            cause = "the key or the certificate is damaged; copy it again"
            if reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                cause = "the key is not that of the first certificate; put its own first"
            elif reason and reason.endswith(("TOO_SMALL", "TOO_WEAK")):
                cause = "the key or its signature is too weak; have a new certificate issued"
            elif "ENCRYPTED" in private:
                cause = "the key is encrypted, and ssl.key.password does not open it"
            raise SettingError(f"Cannot use {key.origin}: {cause}.") from None


def load_authorities(context: ssl.SSLContext, authorities: Pem) -> None:
    try:
        context.load_verify_locations(cadata="".join(authorities.blocks("CERTIFICATE")))
    except ssl.SSLError:
        raise SettingError(
            f"Cannot use {authorities.origin}: a certificate is damaged; copy it again."
        ) from None
    # Like Java, trust whatever is listed, even if it is not a root.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN


def describe_failure(error: OSError) -> str:
    """Why a handshake failed, without OpenSSL's codes."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate was not accepted ({error.verify_message.rstrip('.')})"
    reason = getattr(error, "reason", None)
    if reason in ("WRONG_VERSION_NUMBER", "HTTP_REQUEST", "UNKNOWN_PROTOCOL"):
        return "it does not speak TLS"
    return reason.lower().replace("_", " ") if reason else str(error) or "it hung up"
