"""The programs in examples/, run as their own first lines say."""

import sys

from tests.mesh.test_manual import run_on
from tests.support.harness import ROOT


def test_the_camera_pipeline_follows_the_part_and_leaves_no_data(site):
    agent = site.add(
        "a", *(f"--function={name}=examples.camera_pipeline:{name}" for name in ("develop", "locate"))
    )
    site.ready()
    printed = run_on(agent, sys.executable, ROOT / "examples/camera_pipeline.py")
    assert "frame 0: {'x': 30, 'y': 220, 'bright_pixels': 1600}" in printed
    assert "frame 39: {'x': 498, 'y': 220, 'bright_pixels': 1600}" in printed
    assert agent.cli("data", "list").stdout == ""
