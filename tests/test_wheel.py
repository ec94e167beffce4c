import subprocess
import sys
import zipfile

from tests.support.harness import ROOT

PACKAGES = [
    "edgesched",
    "agent/edgesched_agent",
    "bitstreams/edgesched_bitstreams",
    "coordinator/edgesched_coordinator",
]


def test_the_wheel_has_every_file_of_the_four_packages_and_no_other(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {
        str(path.relative_to((ROOT / package).parent))
        for package in PACKAGES
        for path in (ROOT / package).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
