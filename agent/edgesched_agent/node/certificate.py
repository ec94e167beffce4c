"""The certificate that this node shows on its MQTT and HTTP ports, under the mesh's public authority."""

import asyncio
import json
import socket
import ssl

from edgesched._errors import TaskError
from edgesched._security.token import Token
from edgesched._transport.addresses import split_address
from edgesched_agent.config.tls import in_memory
from edgesched_agent.node.local import LocalNode
from edgesched_agent.node.warnings import Warn
from edgesched_agent.process import children

_ISSUE_S = 30.0


class NodeCertificate:
    """Made when the first client needs it, and again for a new token or address. Its key reaches no disk."""

    def __init__(self, node: LocalNode, warn: Warn) -> None:
        self._node = node
        self._warn = warn
        self._issued: tuple[Token, set[str], ssl.SSLContext] | None = None
        self._issuing = asyncio.Lock()

    async def context(self, address: str) -> ssl.SSLContext:
        """For a client that has connected to this address of the node. Raises TaskError."""
        async with self._issuing:
            token, profile = self._node.token, self._node.profile
            if self._issued and self._issued[0] == token and address in self._issued[1]:
                return self._issued[2]
            addresses = {address, "127.0.0.1", *(split_address(own)[0] for own in profile.addresses)}
            try:
                pems = await _issue(token, f"{profile.name},{socket.gethostname()}", ",".join(addresses))
            except TaskError as error:
                self._warn("tls", f"MQTT and HTTP clients cannot use TLS: {error.message}")
                raise
            self._warn("tls", None)
            context = _by_name(json.loads(pems))
            self._issued = token, addresses, context
            return context


def _by_name(pems: dict[str, str]) -> ssl.SSLContext:
    """Shows each client the certificate for the name that it asks for, or else the usual one."""
    contexts = {name: ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) for name in pems}
    for name, context in contexts.items():
        with in_memory(pems[name]) as path:
            context.load_cert_chain(path)
    usual = contexts.pop("")

    def on_hello(connection: ssl.SSLObject, name: str | None, _: ssl.SSLContext) -> None:
        if name and (context := contexts.get(name.lower())):
            connection.context = context

    usual.sni_callback = on_hello
    return usual


async def authority_pem(token: Token) -> str:
    """What `edgesched ca` prints. Raises TaskError."""
    return await _issue(token)


async def _issue(token: Token, *hosts: str) -> str:
    pipe = asyncio.subprocess.PIPE
    try:
        child = await children.spawn_module(
            "edgesched._security.public_authority", *hosts, stdin=pipe, stdout=pipe, stderr=pipe
        )
        try:
            async with asyncio.timeout(_ISSUE_S):
                output, errors = await child.communicate(token.text().encode())
        finally:
            children.kill(child)
    except (OSError, RuntimeError) as error:  # uvloop raises the second if the child has already died
        cause = str(error) or f"it took over {_ISSUE_S:.0f} s"
    else:
        if not child.returncode:
            return output.decode()
        last_line = errors.decode(errors="replace").strip().rpartition("\n")[2][:200]
        cause = last_line or f"its process {children.exit_text(child.returncode)}"
    raise TaskError("crashed", f"cannot make a certificate: {cause}")
