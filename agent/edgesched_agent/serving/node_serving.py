"""This node's replicas and its router, each made when first needed: an agent with no model loads neither."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from edgesched._protocol.wire import Host, Routes
from edgesched._spec.models import Replica, usable_routings
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.node.local import LocalNode
from edgesched_agent.node.uplink import Uplink

if TYPE_CHECKING:
    from edgesched._routing.router import Router
    from edgesched_agent.serving.replicas import Replicas


class NodeServing:
    def __init__(self, node: LocalNode, uplink: Uplink, make_replicas: "Callable[[], Replicas]") -> None:
        self._node = node
        self._uplink = uplink
        self._make_replicas = make_replicas
        self._routes: Routes | None = None
        self._router: Router | None = None
        self._replicas: Replicas | None = None

    @property
    def replicas(self) -> "Replicas":
        if self._replicas is None:
            self._replicas = self._make_replicas()
        return self._replicas

    @property
    def router(self) -> "Router":
        if self._router is None:
            from edgesched._routing.router import Router

            name = self._node.profile.name
            self._router = Router(self._node.context, name, local=(name, self.replicas.submit))
            self._router.outcomes.link = lambda: self._uplink.link
            if self._routes is not None:
                self._router.update(self._routes)
        return self._router

    @property
    def is_briefed(self) -> bool:
        """Whether a coordinator has sent its records and routes since this agent started."""
        return self._routes is not None

    @property
    def hosts_replicas(self) -> bool:
        return self._replicas is not None and not self._replicas.is_empty

    def reports(self) -> tuple[Replica, ...]:
        return self._replicas.reports() if self._replicas else ()

    def host(self, host: Host) -> None:
        self.replicas.host(host)

    def retire(self, replica: str) -> None:
        self.replicas.retire(replica)

    def take_routes(self, routes: Routes) -> None:
        """A new coordinator may not have heard of a model's replicas yet: then the last routes stand."""
        before = self._routes.models if self._routes else ()
        self._routes = Routes(tuple(usable_routings(routes.models, before).values()))
        if self._replicas is not None:
            self._replicas.renumber(routes)
        if self._router is not None:
            self._router.update(routes)

    def set_devices(self, devices: Sequence[LocalDevice]) -> None:
        if self._replicas is not None:
            self._replicas.set_devices(devices)

    async def close(self) -> None:
        if self._router is not None:
            await self._router.close()
        if self._replicas is not None:
            await self._replicas.close()
