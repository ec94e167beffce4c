"""The OpenCL drivers that the ICD loader in pyopencl's wheel (ocl-icd) would load."""

import importlib.util
import os
from pathlib import Path

from msgspec import Struct


class Icd(Struct, frozen=True):
    source: str  # an .icd file, or a library
    environment: dict[str, str]  # makes the loader see this driver alone


def find_drivers() -> tuple[list[Icd], list[str]]:
    """Each driver once, in a fixed order, and a warning for each .icd file that names none."""
    drivers: dict[str, Icd] = {}
    warnings = []
    for source in _sources():
        try:
            library = Path(source).read_text().strip() if source.endswith(".icd") else source
        except (OSError, UnicodeDecodeError) as error:
            warnings.append(f"OpenCL driver {source} cannot be read: {error}")
            continue
        if not library:
            warnings.append(f"OpenCL driver {source} names no library")
            continue
        identity = os.path.realpath(library) if "/" in library else library
        drivers.setdefault(identity, Icd(source, _environment(source)))
    return list(drivers.values()), warnings


def _sources() -> list[str]:
    default_folder = Path(os.environ.get("OPENCL_VENDOR_PATH") or "/etc/OpenCL/vendors")
    vendors = os.environ.get("OCL_ICD_VENDORS") or str(default_folder)
    sources = [library for library in os.environ.get("OCL_ICD_FILENAMES", "").split(":") if library]
    if Path(vendors).is_dir() or vendors == str(default_folder):
        sources += _icd_files(Path(vendors))
        # `pip install pyopencl[pocl]` puts its driver inside the package.
        package = importlib.util.find_spec("pyopencl")
        if package and package.origin:
            sources += _icd_files(Path(package.origin).parent / ".libs")
    elif vendors.endswith(".icd") and (default_folder / vendors).exists():
        sources.append(str(default_folder / vendors))
    else:
        sources.append(vendors)
    # Workers may run in another folder. A bare library name is left to the dynamic linker.
    return [str(Path(s).absolute()) if "/" in s or s.endswith(".icd") else s for s in sources]


def _icd_files(folder: Path) -> list[str]:
    return sorted(map(str, folder.glob("*.icd")))


def _environment(source: str) -> dict[str, str]:
    environment = {"OCL_ICD_VENDORS": source}
    if "OCL_ICD_FILENAMES" in os.environ:
        # The loader skips a name that is no library, but crashes on an empty list.
        environment["OCL_ICD_FILENAMES"] = os.devnull
    return environment
