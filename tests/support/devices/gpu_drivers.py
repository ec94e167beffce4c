"""Stand-ins for the GPU makers' libraries. They list GPUs, heed CUDA_VISIBLE_DEVICES, and run nothing.

box = GpuBox(tmp_path / "box")
a100 = nvidia("NVIDIA A100-SXM4-80GB", bus=3)
box.nvml(a100); box.opencl("nvidia", a100)    # either, or both; the fastest card first
site.add("a", environment=box.environment)
"""

import functools
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path
from typing import NamedTuple

_PLATFORMS = {
    "nvidia": "NVIDIA CUDA",
    "amdocl64": "AMD Accelerated Parallel Processing",
    "intel": "Intel(R) OpenCL Graphics",
    "Mesa": "Clover",
    "Rusticl": "rusticl",
    "PoCL": "Portable Computing Language",
}


class Card(NamedTuple):
    name: str
    vendor: int
    bus: int = -1  # -1: the driver does not say
    model: str = ""  # what ROCm calls the board's name
    uuid: str = "none"
    unified: bool = False
    mig: bool = False

    @property
    def address(self):
        return f"00e5:{self.bus:02x}:00.0"  # in a domain that no real card has

    def line(self):
        numbers = f"{self.vendor} {self.bus} {self.unified:d} {self.mig:d}"
        return f"{self.name}|{self.model or self.name}|{self.uuid}|{numbers}\n"


def nvidia(name, bus, **fields):
    return Card(name, 0x10DE, bus, uuid=f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, str(bus))}", **fields)


def mig_slice(card, profile, number):
    own = uuid.uuid5(uuid.NAMESPACE_OID, f"{card.bus}.{number}")
    return card._replace(name=f"{card.name} MIG {profile}", uuid=f"MIG-{own}", mig=False)


def amd(name, bus=-1, **fields):
    return Card(name, 0x1002, bus, **fields)


IRIS = Card("Intel(R) Iris(R) Xe Graphics", 0x8086, 0, unified=True)


class GpuBox:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir()
        self.environment = {"OCL_ICD_VENDORS": str(folder), "LD_LIBRARY_PATH": str(folder)}
        self.nvml()  # or a real one would be found

    def opencl(self, driver, *cards):
        library = self._install(f"{driver}.so", _PLATFORMS[driver], cards)
        (self.folder / f"{driver}.icd").write_text(f"{library}\n")

    def nvml(self, *cards):
        self._install("libnvidia-ml.so.1", "NVML", cards)

    def cuda(self, *cards):
        self._install("libcuda.so.1", "CUDA", cards)

    def unload(self):
        """As before the kernel's modules are loaded: each library is there, and fails."""
        for listing in self.folder.glob("*.gpus"):
            listing.unlink()

    def _install(self, name, platform, cards):
        library = self.folder / name
        if not library.exists():
            shutil.copy(Path(_built().name) / "driver.so", library)
        draft = self.folder / "draft"
        draft.write_text(f"{platform}\n" + "".join(card.line() for card in cards))
        draft.rename(f"{library}.gpus")
        return library


@functools.cache
def _built():
    folder = tempfile.TemporaryDirectory(prefix="gpu-drivers-")  # removed when this process ends
    library, source = Path(folder.name) / "driver.so", Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", library, source], check=True)
    return folder
