"""Which folders a service's command may work in, and confinement by an older Landlock alone."""

import json
import os
import pwd
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from edgesched._errors import TaskError
from edgesched._security.token import new_token
from edgesched._spec.policy import Account, Policy
from edgesched_agent.process.confinement import GUARDS_FILES, Means, landlock, places
from edgesched_agent.process.confinement.node import OWNERS_FILE, Confiner
from edgesched_agent.storage.formats import foreign_name
from tests.support.confined_box import TRY
from tests.support.harness import ROOT

FOLDERS = "a/blobs home/.config home/dotfiles keys tmp lib/more work/sub data/one other"
AS_UBUNTU_24_04 = """
import os, sys
from edgesched_agent.process.confinement import Confinement, child, landlock
_, folder, *argv = sys.argv
landlock.version = lambda: 4
child._LAUNCHERS = [f"{folder}/bus"]
child.enter(Confinement((), (folder,), (), False, f"{folder}/home"), None)
os.execv(sys.executable, [sys.executable, *argv])
"""
WITH_A_TOKEN = """
import asyncio, sys
from edgesched_agent.process.confinement import Means, node
node.Means = lambda *_: Means(False, 4)
means = asyncio.run(node.find_means(type("Token", (), {"text": lambda: sys.argv[1].partition("=")[2]})))
print(means.lack, open("/proc/self/cmdline").read().split("\\0")[3:])
"""


@pytest.fixture
def node(tmp_path, monkeypatch):
    for name in FOLDERS.split():
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "keys/token").touch()
    (tmp_path / "work/link").symlink_to(tmp_path / "a")
    (tmp_path / "home/.bashrc").symlink_to("dotfiles/bashrc")
    for name, folder in {"HOME": "home", "TMPDIR": "tmp", "PYTHONPATH": "lib"}.items():
        monkeypatch.setenv(name, str(tmp_path / folder))

    accounts = {}

    def confiner():
        """A new one each time, as after a restart."""
        policy = Policy(accounts=accounts)
        return Confiner(Means(True, 0), tmp_path / "a", [tmp_path / "keys/token"], (), "", lambda: policy)

    def access(account, name):
        try:
            usual = confiner().confinement(account, None, {})
            _, why = confiner().working_in(str(tmp_path / name), account, usual, None)
        except TaskError as error:
            assert error.code == "forbidden"
            return error.message
        return "read" if why else "write"

    return SimpleNamespace(
        access=access,
        give=lambda account, name: accounts.update({account: Account(folders=(str(tmp_path / name),))}),
        hides=lambda account, name: str(tmp_path / name) in confiner().confinement(account, None, {}).secrets,
        operator=lambda account, name: confiner().operator_works_in(str(tmp_path / name), account, None),
    )


def test_private_folders_are_refused_and_those_of_programs_are_read_only(node, tmp_path):
    for name in ("home", "home/.config", "a", "a/blobs", "keys", "tmp", ".", "..", "work/link", "/home"):
        assert "give another --cwd" in node.access("red", name), name
    for name in ("lib", "lib/more", "home/dotfiles", ROOT):
        assert node.access("red", name) == node.access("blue", name) == "read", name
    assert not (tmp_path / "a" / OWNERS_FILE).exists()


def test_another_users_home_is_refused(node, tmp_path, monkeypatch):
    (tmp_path / "other/project").mkdir()
    monkeypatch.setattr(os, "geteuid", lambda: -1)
    homes = {os.getuid(): SimpleNamespace(pw_dir=str(tmp_path / "other"))}
    monkeypatch.setattr(pwd, "getpwuid", homes.__getitem__)
    monkeypatch.setattr(Confiner, "_home", lambda *_: "")
    assert "holds a home" in node.access("red", "other")
    assert node.access("red", "other/project") == "write"


def test_a_folder_belongs_to_the_first_account_that_works_in_it(node, tmp_path):
    assert node.access("red", "work") == node.access("red/ann", "work/sub") == "write"
    assert node.access("red/ann", "data/one") == node.access("red", "data/one") == "write"
    for account, name in [("blue", "work"), ("redder", "work/sub"), ("blue", "data"), ("red/bo", "data/one")]:
        assert "another account works in" in node.access(account, name)
    assert node.hides("blue", "work") and not node.hides("red/bo", "work")
    node.operator("default", "work")
    assert node.access("red", "work") == "write"

    (tmp_path / "a/identity.json").touch()
    assert foreign_name(tmp_path / "a") is None
    (owners := tmp_path / "a" / OWNERS_FILE).write_text(owners.read_text().replace('"red"', '"blue"'))
    assert node.access("blue", "work") == "write" and node.hides("red", "work")
    owners.write_text(owners.read_text().replace("services", "service"))
    assert "unknown field `service`" in node.access("blue", "work")
    owners.write_text("{")
    assert f"{owners} is damaged" in node.access("blue", "work")
    node.operator("default", "other")


def test_the_operators_folder_is_closed_to_services_even_of_the_account_that_it_names(node):
    for name in ("work", "home", "/", "lib"):
        node.operator("default", name)
    assert "the operator works there" in node.access("default", "work/sub") and not node.hides("red", "work")
    node.operator("red", "other")
    assert node.hides("blue", "other") and "the operator works there" in node.access("red", "other")
    assert [node.access("red", name) for name in ("data", "lib")] == ["write", "read"]
    node.operator("blue", "data/one")
    assert node.access("red", "data/one") == "write"


def test_a_folder_that_holds_something_must_be_given(node, tmp_path, monkeypatch):
    monkeypatch.setattr(places, "temporary_folders", lambda _: [tmp_path / "tmp"])
    for name in ("home/project/src", "home/new", "tmp/job/input", "tmp/tmux-1000"):
        (tmp_path / name).mkdir(parents=True)
    assert f'`folders = ["{tmp_path}/home/project"]` under `[accounts."red/ann"]`' in node.access(
        "red/ann", "home/project"
    )
    assert "private files" in node.access("red", "tmp/tmux-1000")
    assert [node.access("red", name) for name in ("work", "home/new", "tmp/job")] == [
        "read",
        "write",
        "write",
    ]
    (tmp_path / "home/new/weights").touch()
    assert node.access("red", "home/new") == "write" and not node.hides("blue", "work")

    node.operator("blue", "work")
    for name in ("work", "home/project"):
        node.give("red", name)
        assert node.access("red", name) == "write" and node.hides("blue", name)
    assert node.access("blue", "work") == "read"  # so a gift can be taken back
    node.give("blue", "home/new")
    assert node.access("blue", "home/new") == "write" and node.hides("red", "home/new")


def test_a_gift_follows_no_link_and_neither_opens_nor_hides_programs(node, tmp_path, monkeypatch):
    monkeypatch.setattr(places, "temporary_folders", lambda _: [tmp_path / "tmp"])
    (tmp_path / "other/link").symlink_to(tmp_path / "data")
    node.give("red", "other/link")
    assert node.access("red", "other/link") == "read"
    node.give("red", "lib")
    assert node.access("red", "lib") == "read" and not node.hides("blue", "lib")


@pytest.mark.skipif(landlock.version() < GUARDS_FILES, reason="needs Landlock")
def test_an_older_landlock_alone_closes_the_session_bus(tmp_path):
    (tmp_path / "home").mkdir()
    with socket.socket(socket.AF_UNIX) as bus, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
        bus.bind(str(tmp_path / "bus")), notices.bind(str(tmp_path / "notices"))
        bus.listen()
        steps = [
            "socket.create_server(('127.0.0.1', 0))",
            "__import__('asyncio').run(__import__('asyncio').sleep(0))",
            "__import__('multiprocessing').get_context('fork').Pool(1).map(abs, [1])",
        ]
        refused = [
            f"connect('{tmp_path}/bus')",
            f"socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'', '{tmp_path}/notices')",
            f"socket.socketpair()[0].connect('{tmp_path}/bus')",
        ]
        argv = [sys.executable, "-c", AS_UBUNTU_24_04, tmp_path, "-c", TRY, *steps, *refused]
        assert json.loads(subprocess.check_output(argv, cwd="/")) == steps


def test_with_landlock_alone_the_token_leaves_the_process_list():
    argv = [sys.executable, "-c", WITH_A_TOKEN, f"--token={(token := new_token('site').text())}", "last"]
    assert subprocess.check_output(argv, text=True) == f" ['--token={'x' * len(token)}', 'last', '']\n"
    assert "use --token-file" in subprocess.check_output(["timeout", "60", *argv], text=True)
