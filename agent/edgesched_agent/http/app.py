"""Everything that an agent serves over HTTP."""

import socket

from edgesched_agent.cluster.node import Node
from edgesched_agent.config.tls import server_context
from edgesched_agent.http.logins import Logins
from edgesched_agent.http.metrics import Metrics
from edgesched_agent.http.open_inference import OpenInference
from edgesched_agent.http.page import Page
from edgesched_agent.http.server import serve
from edgesched_agent.http.viewers import Viewers


async def serve_http(node: Node, sock: socket.socket) -> None:
    logins = Logins(node.records.registry)
    viewers = Viewers(node, logins)
    parts = (OpenInference(node, logins), Metrics(node, viewers), Page(viewers))
    routes = [route for part in parts for route in part.routes()]
    node.records.watchers.append(logins.cut_revoked)
    await serve(sock, routes, server_context(node.settings, node.warn))
