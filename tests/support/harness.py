"""Real agents on loopback, for tests and benchmarks."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

import edgesched

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "edgesched_agent"]
FUNCTIONS = [
    f"--function={name}=tests.support.user_code.functions:{name}"
    for name in ("echo", "pid", "hold", "hold_rows", "fail", "size", "nap", "zeros")
]


def wait_for(condition, what="the condition", timeout_s=30):
    """Returns the first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def clean_environment(**more):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("EDGESCHED_")}
    return inherited | more


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Agent:
    def __init__(self, folder, name, flags, environment, prefix=()):
        self.name = name
        self.state_dir = folder / name
        self.log_path = folder / f"{name}.log"
        self._argv = [*prefix, *COMMAND, "agent", f"--state-dir={self.state_dir}", *flags]
        self._environment = clean_environment(**environment)
        self.start()

    def start(self):
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen(
                self._argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self._environment, cwd=ROOT
            )

    @property
    def alive(self):
        return self.process.poll() is None

    @property
    def log(self):
        return self.log_path.read_text()

    @property
    def token(self):
        return self._read("identity.json")["token"]

    @property
    def address(self):
        return self._read("contact.json")["addresses"][0]

    def _read(self, name):
        path = self.state_dir / name
        wait_for(lambda: path.exists() or not self.alive, path)
        assert path.exists(), self.log
        return json.loads(path.read_text())

    def connect(self):
        assert self.address
        return edgesched.connect(state_dir=self.state_dir, timeout=30)

    def cli(self, *args, **options):
        """Runs a command as a user of this node would."""
        environment = clean_environment(EDGESCHED_STATE_DIR=str(self.state_dir))
        options = {"capture_output": True, "text": True, "timeout": 60, "env": environment} | options
        return subprocess.run([*COMMAND, *map(str, args)], check=False, **options)

    def add_service(self, name, *flags):
        added = self.cli("service", "add", name, "--json", *flags)
        assert added.returncode == 0, added.stderr
        return json.loads(added.stdout)

    def kill(self):
        self.end(signal.SIGKILL)

    def end(self, number=signal.SIGTERM):
        """Returns the exit code, once the agent and all its children are gone."""
        if self.alive:
            children = psutil.Process(self.process.pid).children(recursive=True)
            self.process.send_signal(number)
            self.process.send_signal(signal.SIGCONT)
            try:
                self.process.wait(20)
            finally:
                self.process.kill()
            wait_for(lambda: all(map(is_gone, children)), f"the children of {self.name} to end")
        return self.process.returncode


class Site:
    """The agents of one mesh. The first founds it, and the others get its token and no address."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.agents = {}

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        for agent in self.agents.values():
            agent.kill()
        logs = "".join(f"--- {name}\n{agent.log}" for name, agent in self.agents.items())
        if failure:
            print(logs)
        else:
            assert "Traceback" not in logs, logs

    def __getitem__(self, name):
        return self.agents[name]

    def add(self, name, *flags, environment=None, prefix=(), bind="127.0.0.1", named=True, token=None):
        environment = dict(environment or {})
        if token or self.agents:
            environment["EDGESCHED_TOKEN"] = token or next(iter(self.agents.values())).token
        flags = [f"--bind={bind}", "--port=0", "--mqtt-port=0", *FUNCTIONS, *flags]
        flags += [f"--name={name}"] if named else []
        self.agents[name] = Agent(self.folder, name, flags, environment, prefix)
        return self.agents[name]

    def start(self, *names):
        for name in names:
            self.add(name)
        self.ready()
        return self

    def ready(self):
        """The status, once just the living agents are ready in it."""
        living = [agent for agent in self.agents.values() if agent.alive]
        with living[0].connect() as mesh:

            def formed():
                for agent in living:
                    assert agent.alive, agent.log
                status = mesh.status()
                return status if sum(n["state"] == "ready" for n in status["nodes"]) == len(living) else None

            return wait_for(formed, "the mesh to form")

    def coordinator(self):
        return self.agents[self.ready()["coordinator"]]

    def mqtt_port(self, name):
        return next(node["mqtt_port"] for node in self.ready()["nodes"] if node["name"] == name)
