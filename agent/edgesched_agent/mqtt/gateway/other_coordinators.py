"""Other coordinators on the site's broker.

Each side of a split mesh may reach it, and would run every task that is published. So coordinators tell each
other of their groups there, and only the largest group's reads what services send.
"""

import msgspec

CLAIM_S = 1.0
_SILENCE_S = 3.5
_MOST = 64


class Claim(msgspec.Struct, frozen=True, order=True):
    """The greater one serves."""

    nodes_up: int
    epoch: int
    boot: str
    name: str
    fingerprint: str  # of its mesh


class OtherCoordinators:
    def __init__(self) -> None:
        self.outranked = False
        self._claims: dict[str, tuple[Claim, float]] = {}  # by boot, with when it was heard

    def __bool__(self) -> bool:
        return bool(self._claims)

    def heard(self, payload: bytes, now: float) -> None:
        try:
            claim = msgspec.json.decode(payload, type=Claim)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return
        if claim.boot in self._claims or len(self._claims) < _MOST:
            self._claims[claim.boot] = (claim, now)

    def forget(self) -> None:
        self._claims.clear()

    def review(self, own: Claim, now: float) -> str | None:
        """Settles `outranked`, and returns a warning if there is another coordinator."""
        self._claims = {
            boot: (claim, at) for boot, (claim, at) in self._claims.items() if now - at < _SILENCE_S
        }
        others = [claim for claim, _ in self._claims.values() if claim.boot != own.boot]
        best = max((claim for claim in others if claim.fingerprint == own.fingerprint), default=None)
        self.outranked = best is not None and best > own
        if best:
            serving = best if self.outranked else own
            return (
                f"the mesh is split: {best.name[:64]!r} coordinates too, and reaches the broker but not this "
                f"node. MQTT services are served by {serving.name[:64]!r}"
            )
        if others:
            return (
                "another mesh of this name uses the broker, so both read the same topics; "
                "found one of them anew, with another --mesh"
            )
        return None
