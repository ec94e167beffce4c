"""Data that stays on a modelled GPU or board, and boards' turns. The counts are the driver's own."""

import hashlib
import json
import os
import signal

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from edgesched._errors import STOPPED, TaskError
from edgesched._protocol.records import Record, Service
from edgesched._protocol.wire import Hold, Prefetch, Source
from edgesched_agent.staging import writeback
from edgesched_agent.storage.record_store import RECORDS_FILE
from tests.agent.drivers.opencl.test_boards import OTHER, PAIR, binary_folder
from tests.support.devices.accelerators import Accelerators, Board, Gpu
from tests.support.devices.built_kernels import job_for, run_job
from tests.support.harness import wait_for
from tests.support.pool import PoolHarness, given, kernel, out
from tests.support.runner import SingleNode

GPU, BOARD = 0, 1
MIB = 1 << 20
SIZE = 2 * MIB
N = SIZE // 4
X = np.arange(N, dtype=np.float32)
MEMORY = 16 * MIB  # so 7 blobs fit
SOURCE = """
#define I get_global_id(0)
__kernel void next(__global const float *x, __global float *y) { y[I] = x[I] + 1; }
__kernel void both(__global const float *x, __global float *y, __global float *z) { y[I] = -x[I]; z[I] = 7; }
__kernel void bump(__global float *x) { x[I] += 1; }
__kernel void scribble(__global float *x, __global float *y) { y[I] = x[I]; x[I] = -1; }
__kernel void spin(__global const float *x, __global volatile float *y) { while (y[0] == 0) {} }
"""


def task(entry, *args, items=N):
    return kernel(SOURCE, entry, (items,), *args, durable=False)


def step(x):
    return task("next", x, out(N, keep=True))


def peek(x, entry="next"):
    return task(entry, x, out(1), items=1)


@pytest.fixture(scope="module")
def probed(tmp_path_factory):
    box = Accelerators(tmp_path_factory.mktemp("box"), Gpu(memory_bytes=MEMORY), Board("alpha"))
    box.environment["POCL_PTHREAD_MIN_THREADS"] = "2"  # a copy beside a kernel, also on one core
    return box, box.probe()


class Counts:
    """Since the test began."""

    def __init__(self, box):
        self._box, self._skipped = box, len(box.events())
        self.change = box.change

    def events(self, what):
        return [event for event in self._box.events()[self._skipped :] if event.what == what]

    def moved(self):
        """Whole blobs, to the device and from it."""
        return tuple(
            sum(event.size_bytes for event in self.events(what)) // SIZE for what in ("write", "read")
        )


@pytest.fixture
def driver(probed):
    yield Counts(probed[0])
    probed[0].change(GPU, slowdown=1, memory_bytes=MEMORY)
    probed[0].change(BOARD, slowdown=1, hangs=False, bytes_per_s=0)


@pytest.fixture
def new_node(probed, tmp_path):
    nodes = []

    def new_node(place=GPU):
        nodes.append(SingleNode(probed[1][place], tmp_path / "state"))
        return nodes[-1]

    yield new_node
    for node in nodes:
        node.close()


@pytest.fixture
def node(new_node):
    return new_node()


def chain(node, x, length):
    links = [x]
    for _ in range(length):
        links += node.run(step(links[-1]))
    return links[1:]


def crash(node, driver):
    os.kill(driver.events("run")[-1].pid, signal.SIGKILL)
    node.until(lambda: not node.workers())


def files(node, folder):
    return list((node.folder / folder).iterdir())


def test_an_input_is_uploaded_once_and_no_kernel_can_change_it(node, driver):
    x = node.put(X)
    first, second = (node.end(node.start(peek(x))) for _ in range(2))
    assert (first.bus_bytes, second.bus_bytes) == (SIZE + 4, 4) and 0 < first.bus_ms <= first.timings.transfer
    assert node.where(x) == "saved"
    for _ in range(2):
        (bumped,) = node.run(task("bump", replace(x, mode="inout")))
        (seen,) = node.run(task("scribble", x, out(N)))
        assert np.array_equal(node.get(bumped), X + 1) and np.array_equal(node.get(seen), X)
    assert node.get(*node.run(peek(bumped))) == 2  # an output that is not kept stays too
    assert driver.moved() == (1, 4)
    state = node.state()
    assert (state.to_device_bytes, state.from_device_bytes) == (SIZE, 4 * SIZE + 12)


def test_a_kept_output_is_read_back_only_when_asked_for_and_deleting_frees_it(node, driver):
    x = node.put(X)
    middle, last = chain(node, x, 2)
    assert driver.moved() == (1, 0) and node.where(last) == "unsaved" and node.holding(last).sha256 is None
    assert node.runner.device_cache.inventory()[0].unsaved == tuple(
        node.holding(a).digest for a in (middle, last)
    )
    node.delete(x), node.delete(middle)
    assert node.state().resident_bytes == SIZE
    assert len(files(node, "blobs")) == 1 and len(files(node, "recipes")) == 2  # `last` rests on them
    assert np.array_equal(node.get(last), X + 2) and driver.moved() == (1, 1)
    assert node.holding(last).sha256 == hashlib.sha256(X + 2).hexdigest() and node.where(last) == "saved"
    assert len(files(node, "blobs")) == 1 and not files(node, "recipes")
    node.delete(last)
    assert node.state().resident_bytes == 0 and not files(node, "blobs")
    node.run(task("both", given(X[:1]), *[out(MEMORY // 9)] * 2, items=1))  # it needs that memory
    assert not driver.events("full")


def test_a_task_waits_for_the_memory_of_a_blob_that_is_still_being_dropped(node, driver, monkeypatch):
    (kept,) = chain(node, x := node.put(X), 1)
    side = node.workers()[0].side._channel
    send = side.send
    monkeypatch.setattr(side, "send", lambda frame: node.loop.call_later(0.3, send, frame))
    node.delete(x), node.delete(kept)
    node.run(task("both", given(X[:1]), *[out(MEMORY // 9)] * 2, items=1))
    assert not driver.events("full")


def test_a_full_device_spills_the_least_recently_used(node, driver):
    links = chain(node, node.put(X), 10)
    assert [node.where(link) for link in links] == ["gone"] * 3 + ["unsaved"] * 7
    assert driver.moved() == (1, 3) and not driver.events("full")
    node.run(peek(links[3]))
    node.run(peek(given(X[:1])), reserve_bytes=5 * SIZE)
    assert [index for index, link in enumerate(links) if node.where(link) != "gone"] == [3, 9]
    assert all(np.array_equal(node.get(link), X + count) for count, link in enumerate(links, 1))
    assert len(driver.events("run")) == 12  # nothing was made twice


def test_blobs_make_way_for_a_replica_and_stay_out_of_its_memory(node, driver):
    links = chain(node, node.put(X), 6)
    node.runner.attempts.reservations.set_holds({"r": Hold("the model m", node.device, 4 * SIZE, 0)})
    node.wait(node.runner.device_cache.make_room(node.device))
    assert node.state().resident_bytes == 3 * SIZE
    links += chain(node, links[-1], 3)
    assert node.state().resident_bytes <= 3 * SIZE
    assert all(np.array_equal(node.get(link), X + count) for count, link in enumerate(links, 1))


@pytest.mark.parametrize("stored", [True, False])
def test_a_failed_allocation_evicts_and_tries_again(node, driver, stored):
    links = chain(node, node.put(X), 4)
    driver.change(GPU, memory_bytes=5 * SIZE)  # as if another program had taken the rest
    assert node.get(*node.run(peek(links[-1] if stored else given(X[4:5])))) == 5
    assert driver.events("full") and np.array_equal(node.get(links[0]), X + 1)
    assert len(driver.events("run")) == 5
    if stored:
        driver.change(GPU, memory_bytes=SIZE + 4)
        failure = node.end(node.start(peek(links[0]))).failure
        assert failure.code == "too_large" and "no free memory" in failure.message


def test_what_a_dead_worker_held_is_made_again_even_from_deleted_inputs(node, driver):
    x = node.put(X)
    (middle,) = chain(node, x, 1)
    negated, sevens = node.run(task("both", middle, *[out(N, keep=True)] * 2))
    node.delete(x), node.delete(middle)
    crash(node, driver)
    assert node.where(negated) == "gone"
    assert node.get(*node.run(peek(sevens))) == 8
    assert np.array_equal(node.get(negated), -X - 1) and len(driver.events("run")) == 2 + 2 + 1
    assert len(files(node, "blobs")) == 2 and not files(node, "recipes") and not files(node, "spool")


@pytest.mark.parametrize("by_a_download", [True, False])
def test_an_output_that_has_been_used_is_never_made_again(new_node, driver, by_a_download):
    node = new_node()
    first, second, third = chain(node, node.put(X), 3)
    node.get(second) if by_a_download else node.run(peek(second))
    crash(node, driver)
    runs = len(driver.events("run"))
    with pytest.raises(TaskError, match=r"data_lost: .* might give other bytes"):
        node.get(first)
    assert len(driver.events("run")) == runs
    assert len(files(node, "recipes")) == 1 and node.holding(third).sha256 is None


@pytest.mark.parametrize("fields", [{"durable": True}, {"retries": 0}])
def test_an_output_is_saved_at_once_if_its_task_is_durable_or_may_not_run_again(node, fields):
    (kept,) = node.run(replace(step(node.put(X)), **fields))
    assert node.holding(kept).sha256 == hashlib.sha256(X + 1).hexdigest() and not files(node, "recipes")


@pytest.mark.parametrize(("account", "is_confined"), [("lab", True), ("other", False)])
def test_a_released_recipe_is_confined_if_a_service_could_have_sent_it(
    new_node, driver, account, is_confined
):
    node = new_node()
    (kept,) = chain(node, node.put(X), 1)
    crash(node, driver)
    node.close()
    recipe = json.loads((path := files(node, "recipes")[0]).read_bytes())
    del recipe["order"]["is_confined"]
    path.write_text(json.dumps(recipe | {"format": 1}))
    service = Record(1, "a", Service("camera", account, ("source",), "", "", revoked=True))
    (node.folder / RECORDS_FILE).write_bytes(msgspec.json.encode({"format": 2, "records": [service]}))
    node, asked = new_node(), []
    run = node.runner.pool.run  # the modelled GPU's files are out of a confined worker's reach
    node.runner.pool.run = lambda *args, is_confined: asked.append(is_confined) or run(*args)
    assert np.array_equal(node.get(kept), X + 1) and asked == [is_confined]


def test_data_that_cannot_be_made_again_is_lost_and_says_why(new_node, driver):
    node = new_node()
    (kept,) = chain(node, node.put(X), 1)
    crash(node, driver)
    node.close()
    with files(node, "blobs")[0].open("r+b") as file:
        file.write(b"rot!")
    node = new_node()
    with pytest.raises(TaskError, match=r"data_lost: .* task 't1' .* making it again failed: .* damaged"):
        node.get(kept)
    assert node.end(node.start(peek(kept))).failure.code == "data_lost"


def test_a_retiring_worker_and_a_stopping_agent_save_first(new_node, driver, monkeypatch):
    node = new_node()
    monkeypatch.setattr("edgesched_agent.workers.worker.IDLE_S", 0.05)
    (first,) = chain(node, node.put(X), 1)
    node.until(lambda: node.where(first) == "gone")
    monkeypatch.setattr("edgesched_agent.workers.worker.IDLE_S", 60)
    (second,) = chain(node, first, 1)
    node.close()
    node = new_node()
    assert node.holding(second).sha256 == hashlib.sha256(X + 2).hexdigest()
    assert np.array_equal(node.get(second), X + 2) and len(driver.events("run")) == 2
    with next(node.folder.glob(f"blobs/{node.holding(first).digest}*")).open("r+b") as file:
        file.write(b"rot!")
    assert node.wait(node.store.checked_path(node.holding(first).digest)) is None


def test_recipes_are_bounded_in_depth_number_and_cost(node, driver, monkeypatch):
    monkeypatch.setattr(writeback, "MAX_DEPTH", 2)
    links = chain(node, node.put(X), 4)
    assert [node.where(link) for link in links] == ["unsaved", "unsaved", "saved", "unsaved"]
    with monkeypatch.context() as patch:
        patch.setattr(writeback, "MAX_RECIPES", 3)
        assert node.where(*chain(node, links[0], 1)) == "saved"
    monkeypatch.setattr(writeback, "_COSTLY_MS", 0)
    monkeypatch.setattr(writeback, "_COSTLY_MS_PER_BYTE", 0)
    assert node.where(*chain(node, links[-1], 1)) == "saved"


def test_an_output_that_is_kept_for_long_is_saved_so_that_it_can_be_copied(node, driver, monkeypatch):
    monkeypatch.setattr(writeback, "SAVE_AFTER_S", 0.05)
    (kept,) = chain(node, node.put(X), 1)
    node.until(lambda: node.where(kept) == "saved")
    assert node.holding(kept).copies_due == 2 and driver.moved() == (1, 1)


def test_a_failed_task_leaves_no_recipe(node):
    failure = node.end(
        node.start(task("next", node.put(X), out(N, "int8", keep=True), out(N, keep=True)))
    ).failure
    assert failure.code == "invalid" and not files(node, "recipes") and node.state().resident_bytes == 0


def test_a_hint_uploads_while_a_kernel_runs_and_is_never_an_error(node, driver):
    x, y, z = (node.put(X + number) for number in range(3))
    node.run(peek(x))
    node.call(node.runner.prefetcher.hint, Prefetch("a/none", "lab", {}))
    node.call(node.runner.prefetcher.hint, Prefetch(node.device, "lab", {"data-0": Source("0" * 64, 9, ())}))
    node.hint(node.put(np.zeros(MEMORY, np.uint8)))  # there is no room
    node.hint(y)
    node.until(lambda: node.state().to_device_bytes == 2 * SIZE)
    finished = node.end(node.start(peek(y)))
    assert finished.bus_bytes == 4 and finished.outputs[0].data == np.float32(2).tobytes()

    endless = node.start(task("spin", x, replace(given(np.zeros(1, np.float32)), mode="inout"), items=1))
    node.until(lambda: driver.events("write")[-1].size_bytes == 4)  # the worker has started on it
    node.hint(z)
    node.until(lambda: node.state().to_device_bytes == 3 * SIZE)
    assert driver.moved()[0] == 3 and len(driver.events("run")) == 2 and not node.finished(endless)
    assert len({event.pid for event in driver.events("write")}) == 1


def test_two_half_tasks_share_a_device_and_its_data(node, driver):
    (kept,) = chain(node, node.put(X), 1)
    endless = node.start(peek(kept, "spin"), count=0.5)
    assert node.get(*node.run(peek(kept), count=0.5)) == 2  # from the busy worker, through the disk
    assert not node.finished(endless) and len(node.workers()) == 2 and driver.moved() == (2, 1)
    node.call(node.runner.stop, endless)
    assert node.end(endless).failure.code == "cancelled"

    x, y = node.put(X + 5), node.put(X + 6)
    (survivor,) = node.workers()
    pid = survivor.process._child.pid
    os.kill(pid, signal.SIGSTOP)  # or it might end the first before the second comes
    numbers = [node.start(peek(each), count=0.5) for each in (x, y)]
    wait_for(lambda: len(node.workers()) == 2, "a second worker")
    os.kill(pid, signal.SIGCONT)
    for number in numbers:
        node.outputs(number)
    assert len(node.workers()) == 2
    assert [node.end(node.start(peek(each), count=0.5)).bus_bytes for each in (x, y, x, y)] == [4] * 4


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    folders = [binary_folder(folder / name, source) for name, source in (("a", PAIR), ("b", OTHER))]
    return [job_for(each, [given(X[:8]), out(8)]) for each in folders]


def test_a_board_saves_before_it_is_reprogrammed_or_changes_hands(new_node, driver, images):
    node = new_node(BOARD)

    def run(image, x, **options):
        return node.run(
            replace(image.task, args=(x, out(N, keep=True)), durable=False), like=image, **options
        )[0]

    twice, thrice = images
    four = run(twice, run(twice, node.put(X)))
    assert driver.moved() == (1, 0)
    twelve = run(thrice, four)
    assert driver.moved() == (2, 2) and (node.state().image, node.state().reprogrammings) == (
        thrice.kernel.digest,
        2,
    )
    other = run(thrice, node.put(X), account="shop")
    assert [warm.account for warm in node.runner.pool.warm()] == ["shop"]
    assert np.array_equal(node.get(twelve), 12 * X) and len(driver.events("run")) == 4
    os.kill(driver.events("run")[-1].pid, signal.SIGKILL)
    node.until(lambda: node.state().image is None)
    assert np.array_equal(node.get(run(twice, other)), 6 * X)
    assert node.state().reprogrammings == len(driver.events("reprogramming")) == 5
    assert not driver.events("refusal")


def test_a_board_s_jobs_take_turns_in_one_worker_that_stays(probed, driver, images, tmp_path, monkeypatch):
    monkeypatch.setattr("edgesched_agent.workers.worker.IDLE_S", 0)
    harness = PoolHarness(probed[1][BOARD], tmp_path)
    harness.pool.max_idle = 0
    turns = [
        (images[0], "lab"),
        (images[1], "lab"),
        (images[0], "gone"),
        (images[1], "shop"),
        (images[1], "shop"),
    ]

    async def run_all():
        ends = [harness.loop.create_future() for _ in turns]
        device = harness.device.device.id
        runs = [
            harness.pool.run(job, device, who, end.set_result)
            for (job, who), end in zip(turns, ends, strict=True)
        ]
        runs[2].stop(STOPPED)
        return [(await end).failure for end in ends]

    try:
        assert harness.wait(run_all()) == [None, None, STOPPED, None, None]
        order = sorted(driver.events("run") + driver.events("reprogramming"), key=lambda event: event.start)
        assert [event.what for event in order] == ["reprogramming", "run"] * 3 + ["run"]
        assert not driver.events("refusal")
        assert [(warm.account, warm.program) for warm in harness.pool.warm()] == [("shop", images[1].program)]
    finally:
        harness.close()


def test_a_reprogramming_that_hangs_times_out(probed, driver, images, tmp_path, monkeypatch):
    monkeypatch.setattr("edgesched_agent.workers.worker.REPROGRAM_S", 0.2)
    harness = PoolHarness(probed[1][BOARD], tmp_path)
    try:
        assert run_job(harness, images[0]).failure is None
        driver.change(BOARD, hangs=True)
        failure = run_job(harness, replace(images[1], task=replace(images[1].task, timeout_s=0.1))).failure
        assert failure.code == "timeout"
        assert failure.message == "reprogramming a/fpga0 for twice did not finish within 0.2 s"
        assert harness.pool.warm() == []
        driver.change(BOARD, hangs=False)
        assert run_job(harness, images[1]).failure is None
    finally:
        harness.close()


def test_recipes_keep_no_more_deleted_inputs_than_the_cache_would(probed, driver, tmp_path):
    node = SingleNode(probed[1][GPU], tmp_path / "state", cache_bytes=SIZE)
    try:
        kept = []
        for number in range(4):
            x = node.put(X + number)
            kept += chain(node, x, 1)
            node.delete(x)
        assert [node.where(one) for one in kept] == ["unsaved", "unsaved", "saved", "saved"]
        assert node.where(*chain(node, kept[0], 1)) == "unsaved"  # it pins no more
        assert all(np.array_equal(node.get(one), X + number) for number, one in enumerate(kept, 1))
        assert node.where(*chain(node, node.put(X), 1)) == "unsaved"
    finally:
        node.close()


def test_a_board_is_not_reprogrammed_under_a_copy_of_deleted_data(new_node, driver, images):
    node = new_node(BOARD)
    twice, thrice = images
    x = node.put(X)
    (kept,) = node.run(replace(twice.task, args=(x, out(N, keep=True)), durable=False), like=twice)
    node.delete(x)
    driver.change(BOARD, bytes_per_s=2 * SIZE)
    digest = node.holding(kept).digest
    with node.store.pinned(digest):
        download = node.call(lambda: [node.loop.create_task(node.store.checked_path(digest))])[0]
        node.until(lambda: files(node, "spool"))
        node.call(node.store.cache.discard, kept.ref, digest)
        node.run(thrice.task, like=thrice)
        assert np.array_equal(np.fromfile(node.wait(download), np.float32), 2 * X)
    assert not driver.events("refusal")


def test_a_task_that_is_stopped_as_its_allocation_fails_is_not_tried_again(node, driver):
    wide = task("next", given(X[:1]), out(N // 3), items=1)
    node.outputs(first := node.start(wide))
    number = first + 1  # the worker may answer before `start` returns
    driver.change(GPU, memory_bytes=SIZE // 6)
    (worker,) = node.workers()
    kill = worker.kill

    def kill_and_stop():
        kill()
        driver.change(GPU, memory_bytes=MEMORY)
        node.runner.stop(number)

    worker.kill = kill_and_stop
    assert node.start(wide) == number
    assert node.end(number).failure == STOPPED and len(driver.events("run")) == 1
    assert driver.events("full")
