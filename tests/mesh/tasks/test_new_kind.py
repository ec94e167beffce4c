"""A new kind of task is one row and one folder. This is also the example to copy when adding one.

The kind `sort` returns each of its arrays sorted, in the direction that the task names.
"""

import shutil
import subprocess
import sys

from tests.support.harness import ROOT, Site, clean_environment

# In KINDS, in edgesched/_spec/kinds.py.
ROW = """    "sort": Traits(program_field="sort", description="The direction: up or down."),
"""

# In edgesched_agent/drivers/sort/.
FOLDER = {
    "__init__.py": '"""The `sort` kind."""',
    "driver.py": """
from edgesched_agent.drivers.worker_driver import WorkerDriver


class SortDriver(WorkerDriver):
    executor = "edgesched_agent.drivers.sort.executor:SortExecutor"


DRIVER = SortDriver
""",
    "executor.py": """
import numpy as np

from edgesched._errors import TaskError
from edgesched_agent.child import inputs
from edgesched_agent.child.executor import Executor
from edgesched_agent.child.job import Outcome
from edgesched_agent.child.outputs import produce


class SortExecutor(Executor):
    def load(self, job):  # once for each direction, in a worker that then stays warm
        step = {"up": 1, "down": -1}.get(job.task.entry)
        if step is None:
            raise TaskError("invalid", "sort must be up or down")

        def run(job, spool_prefix):
            arrays = [np.frombuffer(inputs.read(job, arg), arg.dtype) for arg in job.task.args]
            outputs = [(one.dtype.name, one.shape, np.sort(one)[::step].tobytes(), False) for one in arrays]
            return Outcome(produce(outputs, spool_prefix))

        return run
""",
}

CALLER = """
import sys

import numpy as np

import edgesched

with edgesched.connect(state_dir=sys.argv[1], timeout=30) as mesh:
    first = mesh.submit({"sort": "down", "args": [np.array([2, 3, 1])]}).result(60)
    assert first.outputs[0].tolist() == [3, 2, 1]

    large = np.arange(1_000_000)  # which travels as a blob, both ways
    second = mesh.submit({"sort": "down", "args": [large, np.array([0.5, 1.5])]}).result(60)
    assert (second.outputs[0] == large[::-1]).all() and second.outputs[1].tolist() == [1.5, 0.5]
    assert first.timings_ms["warmup"] > second.timings_ms["warmup"] == 0

    try:
        mesh.submit({"sort": "sideways"}).result(60)
    except edgesched.TaskError as error:
        print(error.code, error.message)
"""


def test_a_new_kind_takes_one_row_and_one_folder(tmp_path):
    packages = tmp_path / "packages"
    for package in ("edgesched", "agent/edgesched_agent"):
        shutil.copytree(ROOT / package, packages / package.removeprefix("agent/"))
    table = packages / "edgesched/_spec/kinds.py"
    table.write_text(table.read_text().replace('    "command": Traits(', ROW + '    "command": Traits('))
    (folder := packages / "edgesched_agent/drivers/sort").mkdir()
    for name, text in FOLDER.items():
        (folder / name).write_text(text)

    use_the_copy = {"PYTHONPATH": str(packages), "PYTHONSAFEPATH": "1"}
    with Site(tmp_path / "site") as site:
        agent = site.add("a", environment=use_the_copy)
        assert agent.address
        caller = subprocess.run(
            [sys.executable, "-c", CALLER, agent.state_dir],
            env=clean_environment(**use_the_copy),
            capture_output=True,
            text=True,
            timeout=100,
            check=False,
        )
        assert caller.stdout == "invalid sort must be up or down\n", caller.stderr
