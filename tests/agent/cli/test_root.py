import asyncio
import os
import signal
import subprocess
import sys

import click
import pytest

import edgesched
from edgesched._security.token import new_token
from edgesched_agent.cli.commands import COMMANDS
from edgesched_agent.cli.interrupts import run_interruptibly
from edgesched_agent.cli.root import _edgesched
from tests.support.harness import COMMAND, clean_environment

TOKEN = new_token("site").text()
AGENT = ["agent", "--bind=127.0.0.1", "--port=0", "--mqtt-port=0"]


def cli(folder, *args, **variables):
    environment = clean_environment(EDGESCHED_STATE_DIR=str(folder), **variables)
    return subprocess.run(
        [*COMMAND, *args],
        env=environment,
        input="{}",
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )


def test_version(tmp_path):
    assert cli(tmp_path, "--version").stdout == f"edgesched {edgesched.__version__}\n"


@pytest.mark.parametrize(
    ("args", "code", "message"),
    [
        (["stauts"], 2, "did you mean 'status'"),
        (["status"], 3, "no agent has run"),
        (["token"], 3, "no agent has run"),
        (["status", "--peer=127.0.0.1:x"], 2, "the port must be"),
        (["run", "missing.json"], 2, "missing.json: cannot read it"),
        (["run", "-"], 2, "stdin: a task of kind opencl needs"),
        (["data", "put", "-", "--ttl=soon"], 2, "not a duration"),
        (["data", "get", "ref", "."], 2, "cannot write .: Is a directory"),
        (["service", "add", "cam", "--allow=sorce"], 2, "did you mean 'source'"),
        ([*AGENT, f"--token={TOKEN[:-1]}"], 2, "mistyped or cut short"),
        ([*AGENT, f"--name={TOKEN}"], 2, "--name"),
        ([*AGENT, TOKEN], 2, "unexpected extra argument"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gets_a_message_that_holds_no_token(tmp_path, args, code, message):
    ended = cli(tmp_path, *args)
    assert (ended.returncode, ended.stdout) == (code, "")
    assert ended.stderr.startswith("error: ")
    assert message in ended.stderr
    assert TOKEN[-40:-10] not in ended.stderr


def test_every_command_and_option_has_help():
    commands = [_edgesched.get_command(click.Context(_edgesched), name) for name in COMMANDS]
    assert [command.name for command in commands] == list(COMMANDS)
    commands += [inner for command in commands for inner in getattr(command, "commands", {}).values()]
    for command in commands:
        options = [param for param in command.params if isinstance(param, click.Option)]
        for one in (command, *options):
            assert one.help and not one.help.startswith("Default"), (command.name, one.name)


def test_closed_streams_read_as_empty():
    argv = ["sh", "-c", 'exec "$@" <&- >&-', "sh", *COMMAND, "run", "-"]
    ended = subprocess.run(argv, capture_output=True, text=True, timeout=60, check=False)
    assert (ended.returncode, ended.stderr) == (2, "error: invalid: stdin: it is empty\n")


def test_the_agent_command_loads_no_client_library():
    script = (
        "import sys, edgesched_agent.cli.commands.agent, edgesched_agent.daemon.main; print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not loaded & {
        "rich",
        "numpy",
        "cryptography",
        "edgesched._sdk",
        "edgesched_agent.config.policy",
    }


def test_a_node_that_resets_a_connection_causes_no_traceback(caplog):
    async def report():
        for error in ("unable to perform operation on <TCPTransport>; the handler is closed", "a real fault"):
            context = {"message": error, "exception": RuntimeError(error), "transport": None}
            asyncio.get_running_loop().call_exception_handler(context)

    run_interruptibly(report())
    assert "a real fault" in caplog.text and "is closed" not in caplog.text


def test_a_suspended_command_loses_none_of_its_output():
    program = "from edgesched_agent.cli import root; root._edgesched.main = lambda **_: print('x' * 10**6)"
    argv, environment = [sys.executable, "-c", f"{program}; root.main()"], {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(argv, env=os.environ | environment, stdout=subprocess.PIPE) as process:
        first = process.stdout.read(1)  # so it is in the middle of its write
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        process.send_signal(signal.SIGCONT)
        assert len(first + process.stdout.read()) == 10**6 + 1
