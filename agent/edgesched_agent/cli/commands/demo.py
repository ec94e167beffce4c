"""`edgesched demo`."""

import os

import click


@click.command("demo")
def demo() -> None:
    """Start three agents here, run real work on them, and clean up."""
    for name in [name for name in os.environ if name.startswith("EDGESCHED_")]:
        del os.environ[name]  # they describe the user's mesh, which the demo must not touch

    from edgesched_agent.cli.demo.tour import tour
    from edgesched_agent.cli.interrupts import run_interruptibly

    run_interruptibly(tour())
