"""Everything that an agent serves over HTTP."""

import socket

from edgesched_agent.http.logins import Logins
from edgesched_agent.http.open_inference import OpenInference
from edgesched_agent.http.server import serve
from edgesched_agent.node import Node


async def serve_http(node: Node, sock: socket.socket) -> None:
    logins = Logins(node.records.registry)
    await serve(sock, OpenInference(node, logins).routes())
