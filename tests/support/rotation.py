"""What the tests of replacing the token share."""

import asyncio
import contextlib
import io
import json
import subprocess
from unittest import mock

import pytest

import edgesched
from edgesched._protocol import wire
from edgesched._security.certificates import mint
from edgesched._security.token import parse_token
from edgesched._transport.dial import connect, greet
from edgesched_agent.cli import main
from tests.support.harness import clean_environment, wait_for

ECHO = {"function": "echo", "args": [7]}


def cli(agent, *args, input=""):
    """As `agent.cli`, but in this process, which has done the imports already."""
    streams = {
        "stdin": io.TextIOWrapper(io.BytesIO(input.encode())),
        "stdout": io.StringIO(),
        "stderr": io.StringIO(),
    }
    with (
        mock.patch.dict(
            "os.environ", clean_environment(EDGESCHED_STATE_DIR=str(agent.state_dir)), clear=True
        ),
        mock.patch.multiple("sys", argv=["edgesched", *args], **streams),
        pytest.raises(SystemExit) as end,
    ):
        main()
    printed = streams["stdout"].getvalue(), streams["stderr"].getvalue()
    return subprocess.CompletedProcess(args, end.value.code, *printed)


def done(agent, *args, **options):
    result = cli(agent, *args, "--json", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def names(report, key="nodes"):
    return [node["name"] for node in report[key]]


def await_left_out(agent):
    wait_for(lambda: "token --rejoin" in agent.log, f"{agent.name} to learn that it is left out")


def await_ready(agent, *expected):
    with agent.connect() as mesh:

        def is_formed():
            with contextlib.suppress(edgesched.Unreachable):
                return {one["name"] for one in mesh.status()["nodes"] if one["state"] == "ready"} == {
                    *expected
                }

        wait_for(is_formed, f"a mesh of {expected}")


def secrets_in(folder, token):
    """The files that have the token's secret, as text or as bytes."""
    forms = (token.rpartition(".")[2][:48].encode(), parse_token(token).secret)
    files = (path for path in folder.rglob("*") if path.is_file())
    return sorted(
        str(path.relative_to(folder)) for path in files if any(f in path.read_bytes() for f in forms)
    )


def accepts(agent, token, role="node"):
    """Whether the agent answers a certificate made from the token, from a caller that trusts any agent."""
    context = mint(parse_token(token), role, "node" if role == "node" else "operator").context()
    context.load_verify_locations(cadata=mint(parse_token(agent.token), "node", "node").authority)

    async def ask():
        try:
            with contextlib.closing(await connect((agent.address,), context)) as link:
                greet(link, wire.GetRoster() if role == "node" else wire.Inspect())
                return bool(await link.receive())
        except (ConnectionError, edgesched.TaskError):
            return False

    return asyncio.run(ask())
