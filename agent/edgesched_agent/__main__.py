"""`python -m edgesched_agent` is the `edgesched` command."""

from edgesched_agent.cli import main

if __name__ == "__main__":
    main()
