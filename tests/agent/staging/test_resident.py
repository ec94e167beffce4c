"""Data that stays on a modelled GPU or board, and boards' turns. The counts are the driver's own."""

import hashlib
import os
import signal

import numpy as np
import pytest
from msgspec.structs import replace

from edgesched._errors import STOPPED, TaskError
from edgesched._protocol.wire import Hold, Prefetch, Source
from edgesched_agent.staging import writeback
from tests.agent.drivers.opencl.test_boards import OTHER, PAIR, binary_folder
from tests.support.accelerators import Accelerators, Board, Gpu
from tests.support.built_kernels import job_for, run_job
from tests.support.harness import wait_for
from tests.support.pool import Rig, given, kernel, out
from tests.support.runner import Solo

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
    return kernel(SOURCE, entry, (items,), *args)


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
def new_solo(probed, tmp_path):
    solos = []

    def new_solo(place=GPU):
        solos.append(Solo(probed[1][place], tmp_path / "state"))
        return solos[-1]

    yield new_solo
    for solo in solos:
        solo.close()


@pytest.fixture
def solo(new_solo):
    return new_solo()


def chain(solo, x, length):
    links = [x]
    for _ in range(length):
        links += solo.run(step(links[-1]))
    return links[1:]


def crash(solo, driver):
    os.kill(driver.events("run")[-1].pid, signal.SIGKILL)
    solo.until(lambda: not solo.workers())


def files(solo, folder):
    return list((solo.folder / folder).iterdir())


def test_an_input_is_uploaded_once_and_no_kernel_can_change_it(solo, driver):
    x = solo.put(X)
    first, second = (solo.end(solo.start(peek(x))) for _ in range(2))
    assert (first.bus_bytes, second.bus_bytes) == (SIZE + 4, 4) and 0 < first.bus_ms <= first.timings.transfer
    assert solo.where(x) == "saved"
    for _ in range(2):
        (bumped,) = solo.run(task("bump", replace(x, mode="inout")))
        (seen,) = solo.run(task("scribble", x, out(N)))
        assert np.array_equal(solo.get(bumped), X + 1) and np.array_equal(solo.get(seen), X)
    assert solo.get(*solo.run(peek(bumped))) == 2  # an output that is not kept stays too
    assert driver.moved() == (1, 4)
    state = solo.state()
    assert (state.to_device_bytes, state.from_device_bytes) == (SIZE, 4 * SIZE + 12)


def test_a_kept_output_is_read_back_only_when_asked_for_and_deleting_frees_it(solo, driver):
    x = solo.put(X)
    middle, last = chain(solo, x, 2)
    assert driver.moved() == (1, 0) and solo.where(last) == "unsaved" and solo.holding(last).sha256 is None
    assert solo.runner.device_cache.inventory()[0].unsaved == tuple(
        solo.holding(a).digest for a in (middle, last)
    )
    solo.delete(x), solo.delete(middle)
    assert solo.state().resident_bytes == SIZE
    assert len(files(solo, "blobs")) == 1 and len(files(solo, "recipes")) == 2  # `last` rests on them
    assert np.array_equal(solo.get(last), X + 2) and driver.moved() == (1, 1)
    assert solo.holding(last).sha256 == hashlib.sha256(X + 2).hexdigest() and solo.where(last) == "saved"
    assert len(files(solo, "blobs")) == 1 and not files(solo, "recipes")
    solo.delete(last)
    assert solo.state().resident_bytes == 0 and not files(solo, "blobs")
    solo.run(task("both", given(X[:1]), *[out(MEMORY // 9)] * 2, items=1))  # it needs that memory
    assert not driver.events("full")


def test_a_task_waits_for_the_memory_of_a_blob_that_is_still_being_dropped(solo, driver, monkeypatch):
    (kept,) = chain(solo, x := solo.put(X), 1)
    side = solo.workers()[0].side._channel
    send = side.send
    monkeypatch.setattr(side, "send", lambda frame: solo.loop.call_later(0.3, send, frame))
    solo.delete(x), solo.delete(kept)
    solo.run(task("both", given(X[:1]), *[out(MEMORY // 9)] * 2, items=1))
    assert not driver.events("full")


def test_a_full_device_spills_the_least_recently_used(solo, driver):
    links = chain(solo, solo.put(X), 10)
    assert [solo.where(link) for link in links] == ["gone"] * 3 + ["unsaved"] * 7
    assert driver.moved() == (1, 3) and not driver.events("full")
    solo.run(peek(links[3]))
    solo.run(peek(given(X[:1])), reserve_bytes=5 * SIZE)
    assert [index for index, link in enumerate(links) if solo.where(link) != "gone"] == [3, 9]
    assert all(np.array_equal(solo.get(link), X + count) for count, link in enumerate(links, 1))
    assert len(driver.events("run")) == 12  # nothing was made twice


def test_blobs_make_way_for_a_replica_and_stay_out_of_its_memory(solo, driver):
    links = chain(solo, solo.put(X), 6)
    solo.runner.attempts.reservations.set_holds({"r": Hold("the model m", solo.device, 4 * SIZE, 0)})
    solo.wait(solo.runner.device_cache.make_room(solo.device))
    assert solo.state().resident_bytes == 3 * SIZE
    links += chain(solo, links[-1], 3)
    assert solo.state().resident_bytes <= 3 * SIZE
    assert all(np.array_equal(solo.get(link), X + count) for count, link in enumerate(links, 1))


@pytest.mark.parametrize("stored", [True, False])
def test_a_failed_allocation_evicts_and_tries_again(solo, driver, stored):
    links = chain(solo, solo.put(X), 4)
    driver.change(GPU, memory_bytes=5 * SIZE)  # as if another program had taken the rest
    assert solo.get(*solo.run(peek(links[-1] if stored else given(X[4:5])))) == 5
    assert driver.events("full") and np.array_equal(solo.get(links[0]), X + 1)
    assert len(driver.events("run")) == 5
    if stored:
        driver.change(GPU, memory_bytes=SIZE + 4)
        failure = solo.end(solo.start(peek(links[0]))).failure
        assert failure.code == "too_large" and "no free memory" in failure.message


def test_what_a_dead_worker_held_is_made_again_even_from_deleted_inputs(solo, driver):
    x = solo.put(X)
    (middle,) = chain(solo, x, 1)
    negated, sevens = solo.run(task("both", middle, *[out(N, keep=True)] * 2))
    solo.delete(x), solo.delete(middle)
    crash(solo, driver)
    assert solo.where(negated) == "gone"
    assert solo.get(*solo.run(peek(sevens))) == 8
    assert np.array_equal(solo.get(negated), -X - 1) and len(driver.events("run")) == 2 + 2 + 1
    assert len(files(solo, "blobs")) == 2 and not files(solo, "recipes") and not files(solo, "spool")


def test_data_that_cannot_be_made_again_is_lost_and_says_why(new_solo, driver):
    solo = new_solo()
    (kept,) = chain(solo, solo.put(X), 1)
    crash(solo, driver)
    solo.close()
    with files(solo, "blobs")[0].open("r+b") as file:
        file.write(b"rot!")
    solo = new_solo()
    with pytest.raises(TaskError, match=r"data_lost: .* task 't' .* making it again failed: .* damaged"):
        solo.get(kept)
    assert solo.end(solo.start(peek(kept))).failure.code == "data_lost"


def test_a_retiring_worker_and_a_stopping_agent_save_first(new_solo, driver, monkeypatch):
    solo = new_solo()
    monkeypatch.setattr("edgesched_agent.workers.worker.IDLE_S", 0.05)
    (first,) = chain(solo, solo.put(X), 1)
    solo.until(lambda: solo.where(first) == "gone")
    monkeypatch.setattr("edgesched_agent.workers.worker.IDLE_S", 60)
    (second,) = chain(solo, first, 1)
    solo.close()
    solo = new_solo()
    assert solo.holding(second).sha256 == hashlib.sha256(X + 2).hexdigest()
    assert np.array_equal(solo.get(second), X + 2) and len(driver.events("run")) == 2
    with next(solo.folder.glob(f"blobs/{solo.holding(first).digest}*")).open("r+b") as file:
        file.write(b"rot!")
    assert solo.wait(solo.store.checked_path(solo.holding(first).digest)) is None


def test_recipes_are_bounded_in_depth_number_and_cost(solo, driver, monkeypatch):
    monkeypatch.setattr(writeback, "MAX_DEPTH", 2)
    links = chain(solo, solo.put(X), 4)
    assert [solo.where(link) for link in links] == ["unsaved", "unsaved", "saved", "unsaved"]
    with monkeypatch.context() as patch:
        patch.setattr(writeback, "MAX_RECIPES", 3)
        assert solo.where(*chain(solo, links[0], 1)) == "saved"
    monkeypatch.setattr(writeback, "_COSTLY_MS", 0)
    monkeypatch.setattr(writeback, "_COSTLY_MS_PER_BYTE", 0)
    assert solo.where(*chain(solo, links[-1], 1)) == "saved"


def test_a_failed_task_leaves_no_recipe(solo):
    failure = solo.end(
        solo.start(task("next", solo.put(X), out(N, "int8", keep=True), out(N, keep=True)))
    ).failure
    assert failure.code == "invalid" and not files(solo, "recipes") and solo.state().resident_bytes == 0


def test_a_hint_uploads_while_a_kernel_runs_and_is_never_an_error(solo, driver):
    x, y, z = (solo.put(X + number) for number in range(3))
    solo.run(peek(x))
    solo.call(solo.runner.prefetcher.hint, Prefetch("a/none", "lab", {}))
    solo.call(solo.runner.prefetcher.hint, Prefetch(solo.device, "lab", {"data-0": Source("0" * 64, 9, ())}))
    solo.hint(solo.put(np.zeros(MEMORY, np.uint8)))  # there is no room
    solo.hint(y)
    solo.until(lambda: solo.state().to_device_bytes == 2 * SIZE)
    finished = solo.end(solo.start(peek(y)))
    assert finished.bus_bytes == 4 and finished.outputs[0].data == np.float32(2).tobytes()

    endless = solo.start(task("spin", x, replace(given(np.zeros(1, np.float32)), mode="inout"), items=1))
    solo.until(lambda: driver.events("write")[-1].size_bytes == 4)  # the worker has started on it
    solo.hint(z)
    solo.until(lambda: solo.state().to_device_bytes == 3 * SIZE)
    assert driver.moved()[0] == 3 and len(driver.events("run")) == 2 and not solo.finished(endless)
    assert len({event.pid for event in driver.events("write")}) == 1


def test_two_half_tasks_share_a_device_and_its_data(solo, driver):
    (kept,) = chain(solo, solo.put(X), 1)
    endless = solo.start(peek(kept, "spin"), count=0.5)
    assert solo.get(*solo.run(peek(kept), count=0.5)) == 2  # from the busy worker, through the disk
    assert not solo.finished(endless) and len(solo.workers()) == 2 and driver.moved() == (2, 1)
    solo.call(solo.runner.stop, endless)
    assert solo.end(endless).failure.code == "cancelled"

    x, y = solo.put(X + 5), solo.put(X + 6)
    (survivor,) = solo.workers()
    pid = survivor.process._child.pid
    os.kill(pid, signal.SIGSTOP)  # or it might end the first before the second comes
    numbers = [solo.start(peek(each), count=0.5) for each in (x, y)]
    wait_for(lambda: len(solo.workers()) == 2, "a second worker")
    os.kill(pid, signal.SIGCONT)
    for number in numbers:
        solo.outputs(number)
    assert len(solo.workers()) == 2
    assert [solo.end(solo.start(peek(each), count=0.5)).bus_bytes for each in (x, y, x, y)] == [4] * 4


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    folders = [binary_folder(folder / name, source) for name, source in (("a", PAIR), ("b", OTHER))]
    return [job_for(each, [given(X[:8]), out(8)]) for each in folders]


def test_a_board_saves_before_it_is_reprogrammed_or_changes_hands(new_solo, driver, images):
    solo = new_solo(BOARD)

    def run(image, x, **options):
        return solo.run(replace(image.task, args=(x, out(N, keep=True))), like=image, **options)[0]

    twice, thrice = images
    four = run(twice, run(twice, solo.put(X)))
    assert driver.moved() == (1, 0)
    twelve = run(thrice, four)
    assert driver.moved() == (2, 2) and (solo.state().image, solo.state().reprogrammings) == (
        thrice.kernel.digest,
        2,
    )
    other = run(thrice, solo.put(X), account="shop")
    assert [warm.account for warm in solo.runner.pool.warm()] == ["shop"]
    assert np.array_equal(solo.get(twelve), 12 * X) and len(driver.events("run")) == 4
    os.kill(driver.events("run")[-1].pid, signal.SIGKILL)
    solo.until(lambda: solo.state().image is None)
    assert np.array_equal(solo.get(run(twice, other)), 6 * X)
    assert solo.state().reprogrammings == len(driver.events("reprogramming")) == 5
    assert not driver.events("refusal")


def test_a_board_s_jobs_take_turns_in_one_worker_that_stays(probed, driver, images, tmp_path, monkeypatch):
    monkeypatch.setattr("edgesched_agent.workers.worker.IDLE_S", 0)
    rig = Rig(probed[1][BOARD], tmp_path)
    rig.pool.max_idle = 0
    turns = [
        (images[0], "lab"),
        (images[1], "lab"),
        (images[0], "gone"),
        (images[1], "shop"),
        (images[1], "shop"),
    ]

    async def run_all():
        ends = [rig.loop.create_future() for _ in turns]
        device = rig.device.device.id
        runs = [
            rig.pool.run(job, device, who, end.set_result)
            for (job, who), end in zip(turns, ends, strict=True)
        ]
        runs[2].stop(STOPPED)
        return [(await end).failure for end in ends]

    try:
        assert rig.wait(run_all()) == [None, None, STOPPED, None, None]
        order = sorted(driver.events("run") + driver.events("reprogramming"), key=lambda event: event.start)
        assert [event.what for event in order] == ["reprogramming", "run"] * 3 + ["run"]
        assert not driver.events("refusal")
        assert [(warm.account, warm.program) for warm in rig.pool.warm()] == [("shop", images[1].program)]
    finally:
        rig.close()


def test_a_reprogramming_that_hangs_times_out(probed, driver, images, tmp_path, monkeypatch):
    monkeypatch.setattr("edgesched_agent.workers.worker.REPROGRAM_S", 0.2)
    rig = Rig(probed[1][BOARD], tmp_path)
    try:
        assert run_job(rig, images[0]).failure is None
        driver.change(BOARD, hangs=True)
        failure = run_job(rig, replace(images[1], task=replace(images[1].task, timeout_s=0.1))).failure
        assert failure.code == "timeout"
        assert failure.message == "reprogramming a/fpga0 for twice did not finish within 0.2 s"
        assert rig.pool.warm() == []
        driver.change(BOARD, hangs=False)
        assert run_job(rig, images[1]).failure is None
    finally:
        rig.close()


def test_recipes_keep_no_more_deleted_inputs_than_the_cache_would(probed, driver, tmp_path):
    solo = Solo(probed[1][GPU], tmp_path / "state", cache_bytes=SIZE)
    try:
        kept = []
        for number in range(4):
            x = solo.put(X + number)
            kept += chain(solo, x, 1)
            solo.delete(x)
        assert [solo.where(one) for one in kept] == ["unsaved", "unsaved", "saved", "saved"]
        assert solo.where(*chain(solo, kept[0], 1)) == "unsaved"  # it pins no more
        assert all(np.array_equal(solo.get(one), X + number) for number, one in enumerate(kept, 1))
        assert solo.where(*chain(solo, solo.put(X), 1)) == "unsaved"
    finally:
        solo.close()


def test_a_board_is_not_reprogrammed_under_a_copy_of_deleted_data(new_solo, driver, images):
    solo = new_solo(BOARD)
    twice, thrice = images
    x = solo.put(X)
    (kept,) = solo.run(replace(twice.task, args=(x, out(N, keep=True))), like=twice)
    solo.delete(x)
    driver.change(BOARD, bytes_per_s=2 * SIZE)
    digest = solo.holding(kept).digest
    with solo.store.pinned(digest):
        download = solo.call(lambda: [solo.loop.create_task(solo.store.checked_path(digest))])[0]
        solo.until(lambda: files(solo, "spool"))
        solo.call(solo.store.cache.discard, kept.ref, digest)
        solo.run(thrice.task, like=thrice)
        assert np.array_equal(np.fromfile(solo.wait(download), np.float32), 2 * X)
    assert not driver.events("refusal")


def test_a_task_that_is_stopped_as_its_allocation_fails_is_not_tried_again(solo, driver):
    wide = task("next", given(X[:1]), out(N // 3), items=1)
    solo.run(wide)
    driver.change(GPU, memory_bytes=SIZE // 6)
    (worker,) = solo.workers()
    kill = worker.kill

    def kill_and_stop():
        kill()
        driver.change(GPU, memory_bytes=MEMORY)
        solo.runner.stop(number)

    worker.kill = kill_and_stop
    number = solo.start(wide)
    assert solo.end(number).failure == STOPPED and len(driver.events("run")) == 1
    assert driver.events("full")
