"""The TLS files for etcd, checked here because gRPC would only say that a connection failed."""

import codecs
import ssl
from pathlib import Path
from typing import NamedTuple

from edgesched_agent.settings import AgentError, Settings


class Pems(NamedTuple):
    authority: bytes | None = None
    key: bytes | None = None
    certificate: bytes | None = None


def read_pems(settings: Settings) -> Pems:
    """Raises AgentError."""
    if not any(server.tls for server in settings.etcd):
        if settings.etcd_ca or settings.etcd_cert:
            raise AgentError("--etcd-ca and --etcd-cert need https:// URLs in --etcd", 2)
        return Pems()
    if not all(server.tls for server in settings.etcd):
        raise AgentError("--etcd mixes http:// and https:// URLs, so tasks could travel unencrypted", 2)
    system = ssl.get_default_verify_paths().cafile
    authority = _read(settings.etcd_ca or (Path(system) if system else None), "--etcd-ca")
    pems = Pems(authority, _read(settings.etcd_key, "--etcd-key"), _read(settings.etcd_cert, "--etcd-cert"))
    for flag, path, pem in (
        ("--etcd-ca", settings.etcd_ca, pems.authority),
        ("--etcd-cert", settings.etcd_cert, pems.certificate),
    ):
        if path and not _has_certificate(pem or b""):
            raise AgentError(f"{flag}: {path} holds no certificate in PEM form", 2)
    if settings.etcd_cert:
        _check_pair(settings.etcd_cert, settings.etcd_key)
    return pems


def _read(path: Path | None, flag: str) -> bytes | None:
    try:
        return path.read_bytes().removeprefix(codecs.BOM_UTF8) if path else None
    except OSError as error:
        raise AgentError(f"{flag}: cannot read {path}: {error.strerror}", 2) from None


def _has_certificate(pem: bytes) -> bool:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem.decode("ascii", "ignore"))
    except (ssl.SSLError, ValueError):
        return False
    return True


def _check_pair(certificate: Path, key: Path | None) -> None:
    def refuse_password() -> str:
        raise AgentError(f"--etcd-key: {key} has a passphrase; remove it with `openssl pkey`", 2)

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(certificate, key, refuse_password)
    except OSError:
        raise AgentError(
            f"--etcd-key: {key} is not the private key of {certificate}, in PEM form", 2
        ) from None
