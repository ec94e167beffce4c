import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.support.harness import ROOT, Site, clean_environment, wait_for

PAGE = (ROOT / "docs/reference/cli.md").read_text()


def in_bash(state_dir, *lines):
    """What Tab offers at the end of each line, once the manual's line has run."""
    script = [
        re.search(r"^eval .*bashrc$", PAGE, re.MULTILINE)[0],
        'compopt() { echo -n "<$2>"; }',
    ]
    for line in lines:
        words = line.split(" ")
        script += [
            f"COMP_WORDS=({shlex.join(words)}); COMP_CWORD={len(words) - 1}; COMPREPLY=()",
            '_edgesched_completion edgesched; echo "${COMPREPLY[*]}"',
        ]
    environment = clean_environment(EDGESCHED_STATE_DIR=str(state_dir))
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    argv = ["bash", "-c", "\n".join(script)]
    done = subprocess.run(argv, env=environment, capture_output=True, text=True, timeout=60, check=True)
    assert done.stderr == ""
    return done.stdout.splitlines()


def test_commands_options_and_paths_need_no_mesh(tmp_path):
    offers = {
        "edgesched doc": "doctor",
        "edgesched agent --log-f": "--log-format",
        "edgesched run ": "<default>",
        "edgesched data put ": "<default>",
        "edgesched status --state-dir ": "<dirnames>",
        "edgesched drain ": "",
    }
    assert in_bash(tmp_path, *offers) == list(offers.values())


def test_nodes_and_tasks_come_from_a_mesh_that_answers(tmp_path):
    with Site(tmp_path) as site:
        agent = site.start("alpha")["alpha"]
        with agent.connect() as mesh:
            mesh.submit({"id": "frame-17", "function": "pid"}).result(60)
        offers = {"edgesched drain a": ["alpha"], "edgesched explain fr": ["frame-17"]}
        for line, offer in offers.items():  # a busy machine may miss the half second
            wait_for(lambda line=line, offer=offer: in_bash(agent.state_dir, line) == offer, line)
        agent.kill()
        assert in_bash(agent.state_dir, "edgesched explain fr") == [""]
