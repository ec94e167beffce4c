import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.system.disks import needs_mounts

TRUE = Path("/bin/true").read_bytes()
LOADER = re.search(rb"/lib[\w/]*/ld-[\w.-]+", TRUE)[0]
RUN = """
import os, sys
from edgesched_agent.drivers.command.startup import execute
code, cause = execute(sys.argv[1:], os.environ)
print(cause)
sys.exit(code)
"""


def start(folder, program, prefix=()):
    environment = {"PATH": f"{folder}/bin:/usr/bin:/bin"}
    argv = [*prefix, sys.executable, "-c", RUN, program]
    done = subprocess.run(argv, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    return done.returncode, done.stdout


def script(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("content", "exit_code", "words"),
    [
        (b"#!/bin/sh\r\necho\r\n", 127, r"interpreter '/bin/sh\r': the file has Windows line ends"),
        (b"#!/usr/bin/env sh\r\n", 127, r"interpreter 'sh\r': the file has Windows line ends"),
        (b"#!/bin/bash -e\r\n", 127, r"argument '-e\r': the file has Windows line ends"),
        (b"#!/usr/bin/env python2.1\n", 127, "interpreter 'python2.1', which is not in PATH"),
        (b"#!/usr/bin/env -S python2.1 -u\n", 127, "interpreter 'python2.1', which is not in PATH"),
        (b"#!/usr/bin/env sh -e\n", 127, "env -S"),
        (b"#! /old/venv/python -u\n", 127, "interpreter '/old/venv/python', which does not exist"),
        (b"#!bin/dangling\n", 127, "which is a link to '/gone/python3', which does not exist"),
        (b"#!/etc/passwd\n", 126, "interpreter '/etc/passwd', which is not executable"),
        (b"\xef\xbb\xbf#!/bin/sh\n", 126, "byte order mark"),
        (b"echo hello\n", 126, "does not start with a #! line"),
        (TRUE.replace(LOADER, b"/mus" + LOADER[4:]), 127, "needs the loader (ELF interpreter) '/mus"),
        (TRUE[:18] + b"\xf3\0" + TRUE[20:], 126, f"riscv64, and this node is {os.uname().machine}"),
        (TRUE[:40], 126, "damaged"),
        (b"#!/usr/bin/env sh\necho ran\n", 0, "ran"),
        (b"#!%s -Wignore\r\nprint('ran')\r\n" % os.fsencode(sys.executable), 0, "ran"),
        (b"#!/usr/bin/env -S A=ran sh -e\necho $A\n", 0, "ran"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_true_cause_is_named(tmp_path, content, exit_code, words):
    script(tmp_path / "bin/job", content)
    (tmp_path / "bin/dangling").symlink_to("/gone/python3")
    code, said = start(tmp_path, "job" if len(content) % 2 else "bin/job")
    assert code == exit_code
    assert words in said
    assert "No such file" not in said


def test_a_program_that_is_elsewhere(tmp_path):
    script(tmp_path / "job", b"#!/bin/sh\n")
    assert "write './job'" in start(tmp_path, "job")[1]
    assert f"does not exist in the working folder '{tmp_path}'" in start(tmp_path, "./other")[1]
    assert "sh -c" in start(tmp_path, "echo hello")[1]
    assert "is a folder" in start(tmp_path, "/etc")[1]


@needs_mounts
def test_a_noexec_mount_is_named(tmp_path):
    script(tmp_path / "job", b"#!/bin/sh\n")
    remount = ["unshare", "-m", "sh", "-c", 'mount --bind -o noexec "$0" "$0" && exec "$@"', tmp_path]
    code, said = start(tmp_path, tmp_path / "job", remount)
    assert code == 126
    assert "mounted noexec" in said
