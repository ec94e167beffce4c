"""The site's certificate, which --tls-cert has the MQTT port and HTTP present."""

import logging
import os
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from edgesched._spec.documents import read_text
from edgesched._spec.limits import MIB
from edgesched_agent.config.settings import Settings

log = logging.getLogger(__name__)


def read_lasting(path: Path, limit_bytes: int) -> str:
    """For a file that is read again while the agent runs, as stdin or a pipe cannot be. Raises ValueError."""
    if str(path) == "-" or (os.path.exists(path) and not path.is_file()):  # noqa: PTH110 - pathlib's raises
        raise ValueError("it is read more than once, so it must be an ordinary file")
    return read_text(str(path), limit_bytes)


def read_pem(flag: str, path: Path, kind: str) -> str:
    """In ASCII: comments may be in any language. Raises ValueError unless it has a block of that kind."""
    try:
        text = read_lasting(path, 4 * MIB)
    except ValueError as error:
        raise ValueError(f"{flag} {path}: {error} (it must be a PEM file)") from None
    if f"{kind}-----" not in text:
        raise ValueError(f"{flag} {path}: it holds no {kind.lower()} in PEM form")
    return text.encode("ascii", "ignore").decode()


@contextmanager
def in_memory(pem: str) -> Iterator[str]:
    """A path to it. `ssl` takes a certificate and its key only from files, and the key must reach no disk."""
    with os.fdopen(os.memfd_create("pem"), "w") as file:
        file.write(pem)
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}"


def load_certificate(cert: Path, key: Path, flag: str = "--tls") -> ssl.SSLContext:
    """Raises ValueError, which names the file at fault, and its `flag`-cert or `flag`-key."""

    def no_passphrase() -> NoReturn:  # OpenSSL would ask the terminal
        raise ValueError(f"{flag}-key {key}: it is encrypted; `openssl pkey` removes the passphrase")

    chain, secret = read_pem(f"{flag}-cert", cert, "CERTIFICATE"), read_pem(f"{flag}-key", key, "PRIVATE KEY")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        with in_memory(chain) as chain_path, in_memory(secret) as secret_path:
            context.load_cert_chain(chain_path, secret_path, no_passphrase)
    except OSError as error:
        reason = getattr(error, "reason", None)
        if reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise ValueError(f"{flag}-key {key} is not the key of the first certificate in {cert}") from None
        cause = reason.lower().replace("_", " ") if reason else "one is damaged"
        raise ValueError(f"cannot use {flag}-cert {cert} with {flag}-key {key}: {cause}") from None
    return context


def server_context(settings: Settings, warn: Callable[[str, str | None], None]) -> ssl.SSLContext | None:
    """None without --tls-cert. Each handshake gets the last pair of files that could be loaded."""
    cert, key = settings.tls_cert, settings.tls_key
    if cert is None or key is None:
        return None
    seen = _stamp(cert), _stamp(key)
    first = current = load_certificate(cert, key)

    def on_hello(connection: ssl.SSLObject, name: str | None, _: ssl.SSLContext) -> None:
        nonlocal seen, current
        if (stamps := (_stamp(cert), _stamp(key))) != seen:
            seen = stamps
            try:
                current = load_certificate(cert, key)
            except ValueError as error:
                warn("tls", f"{error}; the earlier certificate stays in use")
            else:
                warn("tls", None)
                log.info("loaded the certificate %s again", cert)
        connection.context = current

    first.sni_callback = on_hello
    return first


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_ctime_ns
