"""Makes this node's advert: its profile, load and health, as the coordinator is told them."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from edgesched._protocol.advert import LEAVING, Advert, DeviceState, Load
from edgesched._protocol.wire import Changed, Message
from edgesched_agent.node.local import LocalNode
from edgesched_agent.node.warnings import Warnings


class Advertiser:
    def __init__(
        self,
        node: LocalNode,
        warnings: Warnings,
        device_states: Callable[[], dict[str, DeviceState]],
        send: Callable[[Message], None],
    ) -> None:
        self._node = node
        self._warnings = warnings
        self._device_states = device_states
        self._send = send
        self.load = Load()
        self._faults: tuple[str, ...] = ()
        self._is_leaving = False
        self._sequence = 0

    def advert(self) -> Advert:
        self._sequence += 1
        warnings, faults = self._warnings.shown(), self._faults + (LEAVING,) * self._is_leaving
        return Advert(self._node.profile, self.load, self._sequence, warnings, self._device_states(), faults)

    def send_now(self) -> None:
        self._send(Changed(self.advert()))

    def update_profile(self, **fields: Any) -> None:
        self._node.profile = replace(self._node.profile, **fields)
        self.send_now()

    def set_faults(self, faults: tuple[str, ...]) -> None:
        if faults != self._faults:
            self._faults = faults
            self.send_now()

    def leave(self) -> None:
        """Has the coordinator drain this node, for the rest of this agent's life."""
        self._is_leaving = True
        self.send_now()
