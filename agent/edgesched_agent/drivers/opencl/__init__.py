"""The `opencl` kind: a kernel. The agent loads only `driver.py`; workers start at `executor.py`."""

from typing import TYPE_CHECKING

from edgesched_bitstreams.library import kernel_names

if TYPE_CHECKING:
    from edgesched_agent.config.settings import Settings


def offers(settings: "Settings") -> dict[str, object]:
    return {"kernels": kernel_names()}
