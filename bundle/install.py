#!/usr/bin/env python3
"""Installs edgesched from this bundle, with no network, and runs `edgesched install` with the other options.

It uses the standard library alone, and starts on Pythons that are too old, so as to say so.
"""

import argparse
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

HERE = Path(__file__).resolve().parent
PREFIX = "/opt/edgesched"


def find_list():
    """Of the wheels for this Python and processor."""
    machine = platform.machine() if sys.maxsize > 2**32 else "32-bit"
    wanted = f"python{sys.version_info[0]}.{sys.version_info[1]}-{machine}"
    known = sorted(path.stem for path in HERE.glob("python*.sha256"))
    if wanted not in known:
        sys.exit(
            f"error: this is {wanted}, and the bundle is for {', '.join(known)}. "
            "Use the bundle for this processor, and one of those Pythons, as in `sudo python3.11 install`"
        )
    return HERE / f"{wanted}.sha256"


def checked_wheels(listing):
    wheels = []
    for digest, name in map(str.split, listing.read_text().splitlines()):
        wheel = HERE / name
        if not wheel.is_file() or hashlib.sha256(wheel.read_bytes()).hexdigest() != digest:
            sys.exit(f"error: {wheel} is missing or damaged; copy the bundle again")
        wheels.append(wheel)
    return wheels


def make_environment(folder, wheels):
    """Debian's python3 has no ensurepip, so pip runs from its own wheel."""
    done = folder / ".complete"
    if done.exists():
        return
    print(f"installing {len(wheels)} wheels into {folder}", flush=True)
    venv.create(folder, clear=True, symlinks=True)
    pip = next(wheel for wheel in wheels if wheel.name.startswith("pip-"))
    options = ["--isolated", "--quiet", "--disable-pip-version-check", "--no-cache-dir"]
    argv = [folder / "bin/python", "-I", pip / "pip", *options, "install", "--no-index", *wheels]
    # stdin may carry the token, which is for the next step.
    if subprocess.run(argv, stdin=subprocess.DEVNULL, env={"PIP_CONFIG_FILE": os.devnull}).returncode:
        shutil.rmtree(folder)
        sys.exit(
            "error: pip could not install the wheels; they need glibc 2.35 or later, and room on the disk"
        )
    os.sync()
    done.touch()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--prefix", metavar="DIR", help=f"where the program goes; default: {PREFIX}")
    parser.add_argument("--no-service", action="store_true", help="install the program, and stop there")
    parser.add_argument("--dry-run", action="store_true", help="try it all in a temporary folder")
    own, others = parser.parse_known_args()
    if own.no_service and others:
        parser.error("with --no-service, nothing would use the other options")
    if not (own.prefix or own.dry_run) and any(word.partition("=")[0] == "--root" for word in others):
        parser.error("--root is for the service's files; also say where the program goes, with --prefix")
    listing = find_list()
    wheels = checked_wheels(listing)
    # A folder for each bundle: a running agent keeps its own files, and there is a way back.
    contents = hashlib.sha256(listing.read_bytes() + os.fsencode(sys.base_prefix)).hexdigest()[:8]
    name = f"{wheels[0].name.split('-')[1]}-{contents}"
    os.umask(0o022)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch if own.dry_run else own.prefix or PREFIX).absolute() / name
        try:
            make_environment(folder, wheels)
        except OSError as error:
            advice = "; use sudo, or another --prefix" * isinstance(error, PermissionError)
            sys.exit(f"error: cannot write {error.filename or folder}: {error.strerror}{advice}")
        command = folder / "bin/edgesched"
        if own.no_service:
            print(f"The command is {command}")
        else:
            sys.exit(subprocess.run([command, "install", *others, *["--dry-run"] * own.dry_run]).returncode)


if __name__ == "__main__":
    main()
