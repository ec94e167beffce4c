"""The certificates, keys and password files that the settings name."""

import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509

from edgesched_agent.doctor.box import Box
from edgesched_agent.doctor.finding import Finding, failure, ok, warning

_PAIRS = (("tls_cert", "tls_key"), ("etcd_cert", "etcd_key"))
_AUTHORITIES = ("broker_ca", "etcd_ca")
_SECRETS = ("tls_key", "etcd_key", "broker_password_file")
_SOON = timedelta(days=14)


def check_files(box: Box) -> list[Finding]:
    findings, usable = [], {}
    for field in (*(certificate for certificate, _ in _PAIRS), *_AUTHORITIES, *_SECRETS):
        path: Path | None = getattr(box.settings, field)
        if path is None:
            continue
        if fault := _access_fault(box, field, path):
            findings.append(fault)
            continue
        usable[field] = path
        if field not in _SECRETS:
            findings.append(_validity(field, path))
        elif path.stat().st_mode & 0o004:
            findings.append(warning(f"every user may read {_place(field, path)}", f"Run `chmod o-r {path}`"))
    for certificate, key in _PAIRS:
        if certificate in usable and key in usable:
            findings += _pairing(key, usable[certificate], usable[key])
    return findings


def _place(field: str, path: Path) -> str:
    return f"--{field.replace('_', '-')} {path}"


def _access_fault(box: Box, field: str, path: Path) -> Finding | None:
    name = box.user.name
    fix = f"Run `sudo chown {name} {path}`, and let that user into the folders above it"
    try:
        path.open("rb").close()
    except OSError as error:
        fix = fix if isinstance(error, PermissionError) else "Give the path of the file"
        return failure(f"cannot read {_place(field, path)}: {error.strerror}", fix)
    return None if box.user.may(path) else failure(f"the user {name} may not read {_place(field, path)}", fix)


def _validity(field: str, path: Path) -> Finding:
    place, now = _place(field, path), datetime.now(UTC)
    try:
        certificates = x509.load_pem_x509_certificates(path.read_bytes())
    except ValueError:
        fix = "Give a PEM file; `openssl x509 -inform der -in FILE` converts a DER one"
        return failure(f"{place} holds no PEM certificate", fix)
    # A chain starts with its own certificate. A bundle of authorities is good while any of them is.
    latest = max(certificates, key=lambda one: one.not_valid_after_utc)
    certificate = latest if field in _AUTHORITIES else certificates[0]
    starts, ends = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if now < starts:
        return failure(f"{place} is not valid until {starts:%Y-%m-%d %H:%M} UTC", "Check this box's clock")
    if now > ends:
        return failure(f"{place} expired on {ends:%Y-%m-%d}", "Renew it, or check this box's clock")
    if now + _SOON > ends:
        return warning(f"{place} expires on {ends:%Y-%m-%d}", "Renew it")
    return ok(f"{place} is valid until {ends:%Y-%m-%d}")


def _pairing(field: str, certificate: Path, key: Path) -> list[Finding]:
    try:
        # With no password given, OpenSSL would prompt for one.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError as error:
        if "MISMATCH" in str(error.reason) or error.reason == "NO_CERTIFICATE_ASSIGNED":
            problem = f"{_place(field, key)} is not the key of {certificate}"
            return [failure(problem, "Give the key that the certificate was made with")]
        fix = "Give both in PEM, the key with no passphrase: `openssl pkey -in KEY` removes one"
        return [failure(f"{_place(field, key)} cannot be loaded with {certificate}", fix)]
    return []
