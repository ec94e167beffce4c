"""The broker and etcd, tried with the agent's own clients, so that the verdict is the one it would reach."""

import asyncio
import secrets
from dataclasses import replace
from typing import TYPE_CHECKING

import aiomqtt

from edgesched_agent.cluster.etcd import open_cluster
from edgesched_agent.cluster.etcd.login import REQUIRE_LOGIN, lacks_login
from edgesched_agent.config.settings import DEFAULT_MESH, AgentError
from edgesched_agent.config.values import Server
from edgesched_agent.mqtt.broker.mosquitto import find_mosquitto
from edgesched_agent.mqtt.broker.rules import topic_prefix
from edgesched_agent.mqtt.broker.site import ACL_ADVICE, SiteBroker, SiteClient
from edgesched_agent.ops.doctor.context import CheckContext, operator_of
from edgesched_agent.ops.doctor.finding import Finding, failure, from_message, ok, warning

if TYPE_CHECKING:
    from edgesched_agent.cluster.etcd.client import EtcdClient

_ECHO_S = 3.0
_CORRECT_IT = "Correct that setting or file; the agent does not start with it"


async def check_broker(context: CheckContext) -> list[Finding]:
    settings = context.settings
    if settings.broker is None:
        if mosquitto := find_mosquitto():
            return [ok(f"as coordinator, this node runs {mosquitto}")]
        return [ok("as coordinator, this node runs the built-in broker; Mosquitto, if installed, is faster")]
    broker = SiteBroker(settings)
    try:
        broker.check()
    except ValueError as error:
        return [failure(str(error), _CORRECT_IT)]
    if skipped := context.out_of_bounds(settings.broker.host):
        return [skipped]
    prefix = topic_prefix(context.token.mesh if context.token else settings.mesh or DEFAULT_MESH)
    topic = f"{prefix}doctor/{secrets.token_hex(8)}"
    try:
        async with SiteClient(broker, "doctor") as client:
            # Mosquitto grants any subscription, and applies its ACL only to messages.
            await client.listen([topic], own=True)
            await client.publish(topic)
            await asyncio.wait_for(anext(client.messages), _ECHO_S)
    except aiomqtt.MqttError as error:
        fix = "Check that it runs, --broker, and the firewalls between"
        return [from_message("failure", f"{broker.url}: {error}", fix)]
    except TimeoutError:
        return [from_message("failure", f"{broker.url}: its ACL denies the agents {prefix}#", ACL_ADVICE)]
    return [ok(f"{broker.url} takes the login, and passes the agents' messages")]


async def check_etcd(context: CheckContext) -> list[Finding]:
    if not context.settings.etcd:
        return []
    try:
        await open_cluster(context.settings).close()  # it connects only when called
    except AgentError as error:
        return [from_message("failure", str(error), _CORRECT_IT)]
    members = await asyncio.gather(*(_check_member(context, server) for server in context.settings.etcd))
    findings = list(dict.fromkeys(finding for member in members for finding in member))
    if any(finding.level == "ok" for finding in findings):  # so there is a quorum, and agents move on to it
        return [warning(one.message, one.fix) if one.fix else one for one in findings]
    return findings


async def _check_member(context: CheckContext, server: Server) -> list[Finding]:
    if skipped := context.out_of_bounds(server.host):
        return [skipped]
    fingerprint = operator_of(context.token).fingerprint if context.token else ""
    key = f"/edgesched/{fingerprint}/".encode()
    cluster = open_cluster(settings := replace(context.settings, etcd=(server,)))
    try:
        if problems := await cluster.failing_members(key):
            fix = "Check that most of etcd's members run, and --etcd and its files"
            return [from_message("failure", problems[0], fix)]
        findings = [ok(f"{server} answers, and has a quorum"), *await _check_space(cluster, server, key)]
        if await lacks_login(settings):
            problem = "etcd takes clients that have no certificate: any of them can run code on the nodes"
            findings.append(warning(problem, REQUIRE_LOGIN))
        return findings
    finally:
        await cluster.close()


async def _check_space(cluster: "EtcdClient", server: Server, key: bytes) -> list[Finding]:
    from edgesched_agent.cluster.etcd.client import EtcdError
    from edgesched_agent.cluster.etcd.space import COMPACT_IT

    try:
        if filling := await cluster.space_warning():
            return [from_message("warning", filling)]
        if await cluster.was_ever_compacted(key):
            return []
    except (OSError, EtcdError) as error:
        return [warning(f"cannot tell how full {server} is: {error}", "Watch its space quota by other means")]
    problem = "etcd's history has never been compacted, and will fill its quota"
    return [warning(problem, f"Unless it is new and has the flag already, {COMPACT_IT}")]
