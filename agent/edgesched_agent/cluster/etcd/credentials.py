"""The TLS files for etcd, checked here because gRPC would only say that a connection failed."""

import ssl
from pathlib import Path
from typing import NamedTuple

from edgesched_agent.config.settings import AgentError, Settings
from edgesched_agent.config.tls import load_certificate, read_pem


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
    authority, certificate, key = settings.etcd_ca, settings.etcd_cert, settings.etcd_key
    try:
        if certificate and key:
            load_certificate(certificate, key, "--etcd")
        return Pems(
            _read("--etcd-ca", authority or (Path(system) if system else None), "CERTIFICATE"),
            _read("--etcd-key", key, "PRIVATE KEY"),
            _read("--etcd-cert", certificate, "CERTIFICATE"),
        )
    except ValueError as error:
        raise AgentError(str(error), 2) from None


def _read(flag: str, path: Path | None, kind: str) -> bytes | None:
    return read_pem(flag, path, kind).encode() if path else None
