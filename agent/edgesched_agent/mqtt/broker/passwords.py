"""Password hashes, in Mosquitto's `$7$` form: PBKDF2-HMAC-SHA512."""

import hashlib
import hmac
import re
import secrets
from base64 import b64decode, b64encode

# Passwords are 128 random bits or more, so stretching would only slow each login.
_ITERATIONS = 101
_SALT_BYTES = 12  # Mosquitto 2.0 takes no other length
_HASH = re.compile(r"\$7\$([1-9][0-9]{0,5})\$([A-Za-z0-9+/]{16})\$([A-Za-z0-9+/]{86}==)")


def hash_password(password: str) -> str:
    salt = secrets.token_bytes(_SALT_BYTES)
    digest = _derive(password, salt, _ITERATIONS)
    return f"$7${_ITERATIONS}${b64encode(salt).decode()}${b64encode(digest).decode()}"


def verify_password(password: str, password_hash: str) -> bool:
    """Whether the hash is of this password. A malformed hash matches none."""
    parts = _HASH.fullmatch(password_hash)
    if parts is None:
        return False
    return hmac.compare_digest(_derive(password, b64decode(parts[2]), int(parts[1])), b64decode(parts[3]))


def is_password_hash(text: str) -> bool:
    return _HASH.fullmatch(text) is not None


def _derive(password: str, salt: bytes, iterations: int) -> bytes:
    return hashlib.pbkdf2_hmac("sha512", password.encode(errors="surrogatepass"), salt, iterations)
