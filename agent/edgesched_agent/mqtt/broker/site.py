"""The site's own broker: how to log in there, why that failed, and a client for it."""

import secrets
import socket
import ssl
from collections.abc import Sequence
from urllib.parse import quote

import aiomqtt
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from edgesched._spec.limits import KIB
from edgesched_agent.config.settings import Settings
from edgesched_agent.config.tls import read_lasting, read_pem
from edgesched_agent.mqtt.broker.client import Client

_LOGIN_REFUSED = (0x86, 0x87)  # MQTT 5's reason codes
_WRONG_VERSION = 0x84
ACL_ADVICE = "give it the rules that `edgesched service acl` prints"


class Denied(aiomqtt.MqttError):
    def __init__(self, topic: str) -> None:
        super().__init__(f"its ACL denies the agents {topic}; {ACL_ADVICE}")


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


class SiteClient(Client):
    """An MQTT 5 connection to a broker that may be far away, frozen or set up wrongly."""

    answer_s = 5.0

    def __init__(self, broker: SiteBroker, node: str, will: aiomqtt.Will | None = None) -> None:
        super().__init__(
            broker.server.host,
            broker.server.port,
            keepalive_s=10,
            in_flight=20,  # what Mosquitto takes by default; EMQX takes 32
            # The broker's log names the node, and no other client can guess the id and so evict it.
            identifier=f"edgesched-{node}-{secrets.token_hex(8)}",
            protocol=aiomqtt.ProtocolVersion.V5,
            will=will,
        )
        self._broker = broker

    def prepare(self) -> None:
        if user := self._broker.server.user:
            self.paho.username_pw_set(user, self._broker.password())
        if context := self._broker.context():
            self.paho.tls_set_context(context)

    async def listen(self, topics: Sequence[str], *, own: bool = False) -> None:
        """Live messages keep their retain flag. This client's come back only with `own`."""
        options = SubscribeOptions(qos=1, noLocal=not own, retainAsPublished=True)
        async with self._answered_within(self.answer_s):
            codes = await self.subscribe([(topic, options) for topic in topics])
        for topic, code in zip(topics, codes, strict=False):
            if isinstance(code, ReasonCode) and code.is_failure:
                raise Denied(topic)

    async def retain(self, topic: str, payload: bytes, for_s: int) -> None:
        """A broker that restarts sends no wills, and may have saved what they would have cleared."""
        properties = Properties(PacketTypes.PUBLISH)  # type: ignore[no-untyped-call]
        properties.MessageExpiryInterval = for_s
        await self.publish(topic, payload, 1, True, properties)

    def cause(self, error: Exception) -> str:
        match error:
            case ssl.SSLCertVerificationError():
                fix = "check --broker-ca, the host name in --broker, and this box's clock"
                return f"its certificate is not trusted ({error.verify_message.rstrip('.')}); {fix}"
            case ssl.SSLError() | ConnectionResetError():
                other = "mqtt://" if self._broker.server.tls else "mqtts://"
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
