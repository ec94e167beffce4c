"""The command line of a benchmark whose parts each get a site of their own."""

import argparse
import tempfile
from collections.abc import Callable

from tests.support.harness import Site


def run_parts(description: str | None, noun: str, *parts: Callable[[Site], None]) -> None:
    """Runs those that the arguments name, or else all."""
    known = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", metavar=noun.upper(), help=", ".join(known))
    names = parser.parse_args().names or known
    if unknown := set(names) - known.keys():
        parser.error(f"no such {noun}: {', '.join(sorted(unknown))}")
    for name in names:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder, Site(folder) as site:
            known[name](site)
