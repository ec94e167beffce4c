"""Who got a new token, and what the operator has still to do."""

from typing import Any

from edgesched._security.token import parse_token
from edgesched_agent.cli.rotation import Rotation
from edgesched_coordinator.cluster.registry import Registry


def rotation_report(done: Rotation) -> dict[str, Any]:
    registry = Registry(done.roster.records)
    profiles = {one.name: one for one in registry.profiles() if one.name in done.links}
    services = [one.name for one in registry.services() if not one.revoked]
    return {
        "mesh": parse_token(done.identity.token).mesh,
        "rotated": done.token is not None,
        "nodes": [
            {"name": name, "address": link.info("peername")[0], "confirmed": name not in done.unconfirmed}
            for name, link in sorted(done.links.items())
        ],
        "left_out": [{"name": name, "reason": why} for name, why in sorted(done.left_out.items())],
        "need_credential": services,
        "need_certificate_of": sorted(
            name for name, one in profiles.items() if not one.tls and (one.mqtt_port or one.http_port)
        ),
        "etcd": any(one.etcd for one in profiles.values()),
        "brokers": sorted({one.broker for one in profiles.values() if one.broker}),
    }


def rotation_lines(report: dict[str, Any], revoked: str | None) -> list[str]:
    lines = ["The new token went to:" if report["rotated"] else "A new token would go to:"]
    for node in report["nodes"]:
        late = "" if node["confirmed"] else ", which stopped answering; it switches when it returns"
        lines.append(f"  {node['name']} at {node['address']}{late}")
    lines.append("If one of these is not yours, shut it out with `edgesched forget NODE --revoke`.")
    if report["left_out"]:
        lines += [
            "Left out:",
            *(f"  {node['name']}: {node['reason']}" for node in report["left_out"]),
            "On each that is yours, give the new token to `edgesched token --rejoin`. It keeps its data.",
        ]
    if services := ", ".join(report["need_credential"]):
        lines.append(f"These services keep their passwords: {services}. Their clients need:")
        lines.append(
            "  with the SDK or the command line, a new credential: `edgesched service credential NAME`"
        )
    if nodes := ", ".join(report["need_certificate_of"]):
        who = "  with TLS" if services else "Browsers and other TLS clients need,"
        lines.append(f"{who} on the MQTT or HTTP port of {nodes}, the new certificate: `edgesched ca`")
    whose = f"{revoked} still has" if revoked else "if a box was stolen, it still has"
    if report["etcd"]:
        lines.append(f"etcd has its own logins: {whose} its --etcd-cert, so revoke that in etcd.")
    for broker in report["brokers"]:
        lines.append(
            f"The broker at {broker} has its own logins: {whose} the agents' password, so change it there "
            "and in each --broker-password-file."
        )
    return lines
