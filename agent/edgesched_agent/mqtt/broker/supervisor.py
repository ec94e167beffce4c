"""Runs the broker as a child on loopback, and keeps it running with the current services."""

import asyncio
import contextlib
import logging
import os
import secrets
import shutil
import signal
import socket
import tempfile
import time
from asyncio.subprocess import PIPE, STDOUT, Process
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from edgesched_agent.mqtt.broker import mosquitto
from edgesched_agent.mqtt.broker.passwords import hash_password
from edgesched_agent.mqtt.broker.rules import NODE_USER, PASSWORD_FILE
from edgesched_agent.node.warnings import Warn
from edgesched_agent.process import children
from edgesched_agent.process.timer import wait_for_event
from edgesched_agent.process.users import temporary_folder

log = logging.getLogger(__name__)

_CHECK_USER = "@check"
_CONFIRM_TIMEOUT_S = 30.0
_FIRST_BACKOFF_S = 0.05
_LAST_BACKOFF_S = 5.0
_MOSQUITTO_TRIES = 3
_CHECK_AGAIN_S = 10.0


class Broker:
    def __init__(self, mesh: str, folder: Path, node_password: str, warn: Warn) -> None:
        self._mosquitto = mosquitto.find_mosquitto()
        self._warn = warn
        self._failures = 0  # since a process last served
        self._mesh = mesh
        self._home = self._folder = folder
        self._node_hash = hash_password(node_password)
        self._services: dict[str, str] = {}
        self._process: Process | None = None
        self._port = 0
        self._listening = asyncio.Event()
        self._changed = asyncio.Event()
        self._in_force = asyncio.Event()  # the process has the latest services, or has ended

    @property
    def kind(self) -> str:
        return "mosquitto" if self._mosquitto else "amqtt"

    async def port(self) -> int:
        """Wait until the broker is listening. Each restart picks a new port."""
        while not self._listening.is_set():
            await self._listening.wait()
        return self._port

    async def set_services(self, services: Mapping[str, str]) -> None:
        """Returns once no login works, and no connection is open, but with one of these password hashes."""
        self._services = dict(services)
        if self._process is not None:  # else the next one starts with them
            self._in_force.clear()
            self._changed.set()
            await self._in_force.wait()

    async def run(self) -> None:
        try:
            await self._keep_running()
        finally:
            self._warn("own broker", None)
            if self._folder != self._home:
                shutil.rmtree(self._folder, ignore_errors=True)

    async def _keep_running(self) -> None:
        backoff_s = _FIRST_BACKOFF_S
        while True:
            started = time.monotonic()
            try:
                reason = await self._run_once()
            except OSError as error:
                reason = f"could not start: {error}"
            self._failures += 1
            self._warn("own broker", f"MQTT is down: the {self.kind} broker {reason}; starting it again")
            if time.monotonic() - started > 2 * _LAST_BACKOFF_S:
                backoff_s = _FIRST_BACKOFF_S
            if self._mosquitto and self._failures >= _MOSQUITTO_TRIES:
                # Too old for this configuration, say, or confined by AppArmor.
                log.warning("%s does not come up: using amqtt instead", self._mosquitto)
                self._mosquitto = None
            await asyncio.sleep(backoff_s)
            backoff_s = min(2 * backoff_s, _LAST_BACKOFF_S)

    async def _run_once(self) -> str:
        """Run one broker process to its end, and say what ended it."""
        port = _free_port()
        services = self._services
        try:
            check_password = self._write_files(port, services)
        except OSError as error:
            if self._folder != self._home and self._folder.exists():
                raise
            # MQTT services must still be told that the disk is full, and get their earlier results.
            self._folder = Path(tempfile.mkdtemp("-broker", "edgesched-", temporary_folder()))
            log.warning("cannot write to %s (%s); using %s", self._home, error.strerror, self._folder)
            check_password = self._write_files(port, services)
        self._process = process = await self._spawn(port)
        last_lines: deque[str] = deque(maxlen=5)
        ending = asyncio.create_task(_read_to_end(process, last_lines))
        serving = asyncio.create_task(self._serve(process, port, services, check_password))
        try:
            await asyncio.wait([ending, serving], return_when=asyncio.FIRST_COMPLETED)
            reason = serving.result() if serving.done() else children.exit_text(ending.result())
            return f"{reason} ({' | '.join(last_lines)})" if last_lines else reason
        finally:
            self._listening.clear()
            serving.cancel()
            ending.cancel()
            try:
                await children.stop(process)  # it has nothing to save, so it needs no grace
            finally:
                self._process = None
                self._in_force.set()

    async def _spawn(self, port: int) -> Process:
        options = {"cwd": self._folder, "stdout": PIPE, "stderr": STDOUT}
        if self._mosquitto is None:
            module = "edgesched_agent.mqtt.broker.amqtt_child"
            return await children.spawn_module(module, self._mesh, str(port), environment=None, **options)
        argv = [self._mosquitto, "-c", mosquitto.CONFIG_FILE]
        return await children.spawn_program(argv, environment=None, **options)

    async def _serve(self, process: Process, port: int, services: dict[str, str], check_password: str) -> str:
        """Keep the process up to date with the services. Returns only to say why that failed."""
        try:
            await _confirm(port, check_password)
            self._failures = 0
            self._warn("own broker", None)
            while True:
                while services != self._services:
                    services = self._services
                    check_password = self._write_passwords(services)
                    await _confirm(port, check_password, reload=process)
                self._port = port
                self._listening.set()
                self._in_force.set()
                await wait_for_event(self._changed, _CHECK_AGAIN_S)
                await _confirm(port, check_password)  # it may have frozen
        except TimeoutError:
            return f"took no login within {_CONFIRM_TIMEOUT_S:.0f} s"
        except OSError as error:
            return f"could not be given its passwords: {error}"

    def _write_files(self, port: int, services: Mapping[str, str]) -> str:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self._mosquitto:
            for name, text in mosquitto.config_files(self._mesh, port).items():
                _write_private(self._folder / name, text)
        return self._write_passwords(services)

    def _write_passwords(self, services: Mapping[str, str]) -> str:
        """Returns a password that is in this version of the file alone: it works once the rest does."""
        check_password = secrets.token_hex(16)
        users = {NODE_USER: self._node_hash, _CHECK_USER: hash_password(check_password), **services}
        lines = "".join(f"{user}:{password_hash}\n" for user, password_hash in users.items())
        _write_private(self._folder / PASSWORD_FILE, lines)
        return check_password


def _free_port() -> int:
    """If another program takes it first, the broker exits and is started again on another."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _write_private(path: Path, text: str) -> None:
    draft = path.with_name(f"{path.name}.new")
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(text)
    draft.replace(path)


async def _read_to_end(process: Process, last_lines: deque[str]) -> int:
    assert process.stdout is not None
    while output := await process.stdout.read(1 << 16):
        for line in output.decode(errors="replace").strip().splitlines():
            log.debug("broker: %s", line)
            last_lines.append(line[:300])
    return await process.wait()


async def _confirm(port: int, check_password: str, reload: Process | None = None) -> None:
    """Wait until the broker takes this password, asking `reload` to read its files again."""
    async with asyncio.timeout(_CONFIRM_TIMEOUT_S):
        while True:
            # Sent on each try: Mosquitto forgets a SIGHUP that comes while it is reloading.
            if reload is not None and reload.returncode is None:
                with contextlib.suppress(ProcessLookupError):  # its end is seen, and logged, elsewhere
                    reload.send_signal(signal.SIGHUP)
            if await _logs_in(port, check_password):
                return
            await asyncio.sleep(0.01)


async def _logs_in(port: int, check_password: str) -> bool:
    # An MQTT 3.1.1 CONNECT: a clean session, no client id, a user and a password.
    fields = (b"", _CHECK_USER.encode(), check_password.encode())
    body = b"\x00\x04MQTT\x04\xc2\x00\x1e" + b"".join(len(field).to_bytes(2) + field for field in fields)
    try:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            writer.write(bytes([0x10, len(body)]) + body)
            return await reader.readexactly(4) == b"\x20\x02\x00\x00"
    except (OSError, asyncio.IncompleteReadError):
        return False
