"""The site's own broker: how to log in there, and why that failed."""

import socket
import ssl
from collections.abc import Iterator
from random import uniform
from urllib.parse import quote

import aiomqtt

from edgesched._spec.limits import KIB
from edgesched_agent.config.settings import Settings
from edgesched_agent.config.tls import read_lasting, read_pem

_FIRST_PAUSE_S = 0.1
_LAST_PAUSE_S = 2.0
_LOGIN_REFUSED = (0x86, 0x87)  # MQTT 5's reason codes
_WRONG_VERSION = 0x84
ACL_ADVICE = "give it the rules that `edgesched service acl` prints"


class SiteBroker:
    def __init__(self, settings: Settings) -> None:
        assert settings.broker
        self.server = server = settings.broker
        user = f"{quote(server.user, safe='')}@" if server.user else ""
        self.url = f"{'mqtts' if server.tls else 'mqtt'}://{user}{server}"
        self._ca = settings.broker_ca
        self._password_file = settings.broker_password_file

    def check(self) -> None:
        """Raises ValueError for settings that could never work."""
        if self._ca and not self.server.tls:
            raise ValueError("--broker-ca needs a --broker that starts with mqtts://")
        if self._password_file and not self.server.user:
            raise ValueError("--broker-password-file needs a user in --broker, as in mqtts://user@host")
        self.password()
        self.context()

    def password(self) -> str | None:
        """Read for each connection, like the authority, so that a new one needs no restart."""
        if self._password_file is None:
            return None
        try:
            lines = [line for line in read_lasting(self._password_file, 16 * KIB).split("\n") if line.strip()]
            if len(lines) != 1:
                raise ValueError(f"it must hold the password alone, on one line, and has {len(lines)} lines")
        except ValueError as error:
            raise ValueError(f"--broker-password-file {self._password_file}: {error}") from None
        return lines[0].strip()

    def context(self) -> ssl.SSLContext | None:
        if not self.server.tls:
            return None
        if self._ca is None:
            return ssl.create_default_context()
        # Python 3.13's default context refuses most home-made CAs.
        text = read_pem("--broker-ca", self._ca, "CERTIFICATE")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            context.load_verify_locations(cadata=text)
        except ssl.SSLError:
            raise ValueError(f"--broker-ca {self._ca}: its certificate is damaged") from None
        return context

    def cause(self, error: Exception) -> str:
        """Why connecting failed, and what to do."""
        match error:
            case ssl.SSLCertVerificationError():
                fix = "check --broker-ca, the host name in --broker, and this box's clock"
                return f"its certificate is not trusted ({error.verify_message.rstrip('.')}); {fix}"
            case ssl.SSLError() | ConnectionResetError():
                other = "mqtt://" if self.server.tls else "mqtts://"
                return f"it hung up before the login; check the port, and whether it takes {other}"
            case socket.gaierror():
                return "its host name is not found"
            case TimeoutError():
                return "it does not answer"
            case OSError():
                return f"{(error.strerror or str(error)).lower()}; check that it runs, and its port"
            case aiomqtt.MqttCodeError() if error.rc in _LOGIN_REFUSED:
                return "it refused the login; check the user in --broker, and --broker-password-file"
            case aiomqtt.MqttCodeError() if error.rc == _WRONG_VERSION:
                return "it does not speak MQTT 5"
        return str(error)


def pauses_s() -> Iterator[float]:
    """Between tries to connect. They differ, so that nodes do not all come back at once."""
    pause_s = _FIRST_PAUSE_S
    while True:
        yield uniform(pause_s / 2, pause_s)
        pause_s = min(2 * pause_s, _LAST_PAUSE_S)
