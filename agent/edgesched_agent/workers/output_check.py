"""A confined worker's outputs, made safe for a store that every account shares."""

import hashlib
from pathlib import Path

from msgspec.structs import replace

from edgesched._spec import limits
from edgesched_agent.child.job import Job, Outcome, Produced


def names_only_its_own(job: Job, outcome: Outcome) -> bool:
    """Whether each output that stayed on the device has a name that the job was given."""
    names = job.residence.names if job.residence else ()
    return all(made.path or made.digest is None or made.digest in names for made in outcome.outputs)


def sealed(outcome: Outcome) -> Outcome:
    """With a copy in place of each file, which the worker may still have open, and its true digest."""
    return replace(outcome, outputs=tuple(_seal(made) if made.path else made for made in outcome.outputs))


def _seal(made: Produced) -> Produced:
    path, checksum = Path(made.path or ""), hashlib.sha256()
    with path.open("rb", buffering=0) as written:
        left = path.stat().st_size
        path.unlink()
        with path.open("xb") as copy:
            while chunk := written.read(min(left, 256 * limits.KIB)):
                checksum.update(chunk)
                left -= copy.write(chunk)
    return replace(made, digest=checksum.hexdigest())
