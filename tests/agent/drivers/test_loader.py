import subprocess
import sys

IDLE_AGENT = """
import pathlib, sys
import edgesched_agent.daemon.main
from edgesched_agent.config.settings import Settings
from edgesched_agent.drivers.loader import offers

offered = offers(Settings(state_dir=pathlib.Path("state"), functions={"b": "m:b", "a": "m:a"}))
assert offered["functions"] == ("a", "b") and offered["kernels"]
print([name for name in sys.modules if name.startswith("edgesched_agent.drivers.") and name.count(".") > 2])
"""


def test_a_node_says_what_it_offers_without_loading_a_driver():
    assert subprocess.check_output([sys.executable, "-c", IDLE_AGENT], text=True) == "[]\n"
