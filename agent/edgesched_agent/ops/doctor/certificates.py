"""The certificates, keys and password files that the settings name."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509

from edgesched_agent.config.tls import load_certificate, read_pem
from edgesched_agent.ops.doctor.context import CheckContext
from edgesched_agent.ops.doctor.finding import Finding, failure, ok, warning

_AUTHORITIES = ("broker_ca", "etcd_ca")
_SECRETS = ("tls_key", "etcd_key", "broker_password_file")
_SOON = timedelta(days=14)


def check_files(context: CheckContext) -> list[Finding]:
    findings, usable = [], {}
    for field in ("tls_cert", "etcd_cert", *_AUTHORITIES, *_SECRETS):
        path: Path | None = getattr(context.settings, field)
        if path is None:
            continue
        if fault := _access_fault(context, field, path):
            findings.append(fault)
            continue
        usable[field] = path
        if field not in _SECRETS:
            findings.append(_validity(field, path))
        elif path.stat().st_mode & 0o004:
            findings.append(warning(f"every user may read {_place(field, path)}", f"Run `chmod o-r {path}`"))
    if "tls_cert" in usable and "tls_key" in usable:  # etcd's pair is for its own check
        try:
            load_certificate(usable["tls_cert"], usable["tls_key"])
        except ValueError as error:
            findings.append(failure(str(error), "Give a certificate and its own key, unencrypted and in PEM"))
    return findings


def _place(field: str, path: Path) -> str:
    return f"--{field.replace('_', '-')} {path}"


def _access_fault(context: CheckContext, field: str, path: Path) -> Finding | None:
    name = context.user.name
    fix = f"Run `sudo chown {name} {path}`, and let that user into the folders above it"
    try:
        path.open("rb").close()
    except OSError as error:
        fix = fix if isinstance(error, PermissionError) else "Give the path of the file"
        return failure(f"cannot read {_place(field, path)}: {error.strerror}", fix)
    if not context.user.may(path):
        return failure(f"the user {name} may not read {_place(field, path)}", fix)
    return None


def _validity(field: str, path: Path) -> Finding:
    place, now = _place(field, path), datetime.now(UTC)
    try:
        certificates = x509.load_pem_x509_certificates(read_pem(place, path, "CERTIFICATE").encode())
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
