"""Why a node is draining, and how far that has come."""

from edgesched._protocol.views import DrainView, NodeView
from edgesched._text import duration_text


def drain_lines(node: NodeView) -> list[str]:
    if (drain := node.drain) is None:
        return []
    if node.state == "down":
        return [f"{node.name} is down, and takes no work until `edgesched undrain {node.name}`"]
    reasons = ["the operator asked"] * drain.by_operator + drain.faults
    lines = [f"{node.name} is {node.state}: {'; '.join(reasons)}"]
    if drain.waiting_for:
        lines.append(f"  {waiting_text(drain)}")
    return lines + [f"  it still has {what}" for what in drain.left_behind]


def waiting_text(drain: DrainView) -> str:
    text = f"waiting for {', and for '.join(drain.waiting_for)}"
    if drain.protected_s >= 1:
        text += f"; the last task is stopped in {duration_text(drain.protected_s)}"
    return text


def drain_report(name: str, node: NodeView | None) -> dict[str, object]:
    """For --json. A node that was forgotten has no state."""
    return {"node": name, "state": node and node.state, "drain": node and node.drain}
