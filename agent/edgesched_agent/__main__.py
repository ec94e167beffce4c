"""`python -m edgesched_agent` is the `edgesched` command."""

import os
import sys

if __name__ == "__main__":
    # `-m` puts the working folder first on the path, where a user's click.py or random.py would be found.
    if not sys.flags.safe_path and sys.path[0] == os.readlink("/proc/self/cwd"):  # noqa: PTH115
        del sys.path[0]

    from edgesched_agent.cli import main

    main()
