"""Starts an agent: checks its files, claims its state folder, and settles its name."""

import asyncio
import errno
import logging
from contextlib import ExitStack

import uvloop

from edgesched._background import BackgroundTasks, first_error
from edgesched._state_dir import IDENTITY_FILE, StateError
from edgesched._transport.link import on_loop_error
from edgesched_agent.config.settings import AgentError, Settings
from edgesched_agent.config.tls import load_certificate
from edgesched_agent.daemon.environment import settle_process
from edgesched_agent.daemon.ports import open_ports
from edgesched_agent.daemon.shutdown import StopSignals
from edgesched_agent.daemon.systemd import feed_watchdog
from edgesched_agent.daemon.wiring import run_node
from edgesched_agent.mqtt.broker.site import SiteBroker
from edgesched_agent.storage.formats import refuse_newer
from edgesched_agent.storage.identity import claim_folder, settle_identity, spare_name
from edgesched_coordinator.node.member import NameTaken

log = logging.getLogger(__name__)


def run_agent(settings: Settings) -> None:
    """Runs until SIGTERM or SIGINT. Raises AgentError."""
    settle_process()
    try:
        refuse_newer(settings.state_dir)
        if settings.tls_cert and settings.tls_key:
            load_certificate(settings.tls_cert, settings.tls_key)
        if settings.broker:
            SiteBroker(settings).check()
    except ValueError as error:
        raise AgentError(str(error), exit_code=2) from None
    with claim_folder(settings.state_dir):
        try:
            uvloop.run(_run_until_signal(settings))
        except StateError as error:
            raise AgentError(str(error)) from None
        except OSError as error:
            if error.filename is None and error.errno != errno.ENOSPC:
                raise
            raise AgentError(f"cannot use {error.filename or settings.state_dir}: {error.strerror}") from None


async def _run_until_signal(settings: Settings) -> None:
    asyncio.get_running_loop().set_exception_handler(on_loop_error)
    background = BackgroundTasks()
    background.start(feed_watchdog())
    try:
        await _run_named(settings, StopSignals(background))
    except asyncio.CancelledError:
        log.info("stopped")
    finally:
        await background.close()


async def _run_named(settings: Settings, signals: StopSignals) -> None:
    """Boxes made from one disk image share a host name, so a name that nobody chose gives way."""
    name = None
    while True:
        founding = not (settings.token or settings.peers or (settings.state_dir / IDENTITY_FILE).exists())
        with ExitStack() as stack:
            ports = open_ports(settings, stack)
            identity = await settle_identity(settings, name)
            try:
                # Before Python 3.13, a task whose TaskGroup has failed counts as cancelling ever after.
                await asyncio.create_task(run_node(settings, identity, ports, signals, founding=founding))
            except ExceptionGroup as group:
                error = first_error(group)
                if isinstance(error, AgentError):
                    raise error from None
                if not isinstance(error, NameTaken):
                    raise
                if settings.name:
                    raise AgentError(f"{error}; give this node another --name", exit_code=2) from None
                if signals.has_stopped:  # the group raised its error in place of the signal's
                    raise asyncio.CancelledError from None
                name = spare_name(identity.name)
                log.warning("%s; this node is now %r", error, name)
