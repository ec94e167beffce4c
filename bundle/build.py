"""Builds one archive for each processor: the wheels of edgesched and all it needs, and an installer."""

import hashlib
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import click

from edgesched import __version__

ROOT = Path(__file__).resolve().parent.parent
LOCK = ROOT / "requirements-dev.lock"
ARCHES = ("x86_64", "aarch64")
PYTHONS = ("3.11", "3.12", "3.13")
GLIBC_MINOR = 35  # Ubuntu 22.04's; Debian 12 has 2.36
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")


def run(*argv: object) -> str:
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, cwd=ROOT)
    if done.returncode:
        raise click.ClickException(done.stderr.strip())
    return done.stdout


def locked() -> dict[str, str]:
    """Each `name==version` of the lock, with its hashes as options."""
    entries = LOCK.read_text().replace("\\\n", " ").splitlines()
    return {
        line.split()[0]: " ".join(re.findall(r"--hash=\S+", line)) for line in entries if line[:1].isalnum()
    }


def needed(arch: str, python: str) -> list[str]:
    """pip would read the environment markers for this machine, so uv reads them for the target."""
    pins = run(
        *(ROOT / ".tools/bin/uv", "pip", "compile", "pyproject.toml", "--constraints", LOCK),
        *("--extra", "onnx", "--extra", "etcd"),
        *("--python-version", python, "--python-platform", f"{arch}-manylinux_2_{GLIBC_MINOR}"),
        *("--no-header", "--no-annotate", "--color", "never"),
    ).split()
    return [*pins, next(pin for pin in locked() if pin.startswith("pip=="))]


def fetch(pins: list[str], arch: str, python: str, folder: Path) -> None:
    """Puts a wheel of each in the folder. Whatever is downloaded must have a hash that the lock lists."""
    hashes, listing = locked(), folder.with_suffix(".txt")
    if unlocked := set(pins) - hashes.keys():
        raise click.ClickException(f"{', '.join(sorted(unlocked))} is not in the lock; run scripts/lock")
    tags = [f"manylinux_2_{minor}" for minor in range(GLIBC_MINOR, 4, -1)] + ["manylinux2014"]
    target = ["--python-version", python, *(f"--platform={tag}_{arch}" for tag in tags)]
    checked = ["--no-deps", "--require-hashes", "--requirement", listing]
    folder.mkdir(parents=True)
    pins = list(pins)
    while pins:
        listing.write_text("".join(f"{pin} {hashes[pin]}\n" for pin in pins))
        try:
            run(*PIP, "download", "--only-binary=:all:", *target, *checked, "--dest", folder)
        except click.ClickException as error:
            if not (lacking := re.search(r"No matching distribution found for (\S+)", error.message)):
                raise
            pins.remove(pin := lacking[1])
        else:
            return
        listing.write_text(f"{pin} {hashes[pin]}\n")
        with tempfile.TemporaryDirectory() as built:
            run(*PIP, "wheel", *checked, "--wheel-dir", built)
            (wheel,) = Path(built).iterdir()
            if not wheel.name.endswith("-none-any.whl"):
                raise click.ClickException(f"{pin} has no wheel for Python {python} on {arch}")
            shutil.copy(wheel, folder)


def build(arch: str, pythons: tuple[str, ...], own_wheel: Path, archive: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch, archive.stem)
        (bundle / "wheels").mkdir(parents=True)
        for python in pythons:
            click.echo(f"Fetching the wheels for Python {python} on {arch}", err=True)
            fetch(needed(arch, python), arch, python, fetched := Path(scratch, python, "wheels"))
            # Where two lists name one file, it must be one content, also if it was built twice.
            wheels = [bundle / "wheels" / wheel.name for wheel in (own_wheel, *sorted(fetched.iterdir()))]
            for wheel in wheels:
                if not wheel.exists():
                    shutil.copy(own_wheel if wheel.name == own_wheel.name else fetched / wheel.name, wheel)
            lines = (f"{digest(wheel)}  wheels/{wheel.name}\n" for wheel in wheels)
            (bundle / f"python{python}-{arch}.sha256").write_text("".join(lines))
        shutil.copy(ROOT / "bundle/install.py", bundle / "install")
        shutil.copy(ROOT / "LICENSE", bundle)
        with tarfile.open(archive, "w") as tar:  # wheels are compressed already
            tar.add(bundle, bundle.name, filter=as_roots)


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def as_roots(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "root", "root"
    member.mode = 0o755 if member.isdir() or member.name.endswith("/install") else 0o644
    return member


@click.command()
@click.option("--arch", "arches", type=click.Choice(ARCHES), multiple=True, help="Default: both.")
@click.option("--python", "pythons", metavar="3.N", multiple=True, help=f"Default: {', '.join(PYTHONS)}.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="Default: dist/.")
def main(arches: tuple[str, ...], pythons: tuple[str, ...], out: Path | None) -> None:
    """Build the offline bundles, and print each one's SHA-256 and path."""
    (out := out or ROOT / "dist").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", scratch)
        (own_wheel,) = Path(scratch).iterdir()
        for arch in arches or ARCHES:
            archive = out / f"edgesched-{__version__}-{arch}.tar"
            build(arch, tuple(dict.fromkeys(pythons)) or PYTHONS, own_wheel, archive)
            click.echo(f"{digest(archive)}  {archive}")


if __name__ == "__main__":
    main(prog_name="scripts/bundle")
