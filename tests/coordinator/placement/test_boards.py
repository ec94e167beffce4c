import random

import pytest

from edgesched._errors import TaskError
from edgesched._protocol.kernels import Variant
from edgesched._protocol.records import OPERATOR_SERVICE, Service
from edgesched._protocol.wire import StoreChanged
from tests.support.scheduler import FakeMesh

MIB = 1 << 20
SOURCE = Variant("text", 100)


def image(name, board="u50*"):
    return Variant(f"{name}-image", 20 * MIB, binary=True, device_type="fpga", boards=(board,))


def call(name):
    return {"kernel": name, "source": None}


def board_mesh(boards=1):
    mesh = FakeMesh("a", boards=boards)
    for name in "AB":
        mesh.add_kernel(name, image(name))
    return mesh


def drain(mesh, run_ms=10):
    """Plays one board, which takes 1.6 s to load an image. Returns the tasks in the order that they ran."""
    order, held = [], None
    while mesh.running:
        ((name, (_, assign)),) = mesh.running.items()
        warmup_ms, held = 1600 * (assign.program != held), assign.program
        mesh.wait((warmup_ms + run_ms) / 1000)
        mesh.finish(name, run_ms=run_ms, warmup_ms=warmup_ms)
        order.append(name)
    return order


def test_each_device_is_sent_its_own_variant_and_where_to_fetch_it():
    mesh = FakeMesh("a")
    mesh.join("b", boards=1)
    mesh.add_kernel("fir", SOURCE, image("other", "kv260"), image("fir"))
    for device, variant, program in (("b/fpga0", 2, "image:fir-image"), ("b/cpu0", 0, "file:text")):
        mesh.submit(device[2:], needs={"device_id": device}, **call("fir"))
        assign = mesh.running[device[2:]][1]
        assert (assign.kernel.variant, assign.program) == (variant, program)
        assert [holder.node for holder in assign.sources[assign.kernel.digest].holders] == ["a"]
    assert mesh.explain("fpga0").candidates[0].terms_ms["transfer"] > 200
    assert "reprogramming" in mesh.explain("fpga0").summary


def test_build_options_make_another_program_of_an_added_source():
    mesh = FakeMesh("ab")
    mesh.add_kernel("fir", SOURCE)
    for name in "ab":
        mesh.submit(name, needs={"node": name}, options=f"-DNAME={name}", **call("fir"))
    assert len({assign.program for _, assign in mesh.running.values()}) == 2


@pytest.mark.parametrize(
    ("fields", "code", "cause"),
    [
        ({}, "unplaceable", "a/fpga0 is a board, which runs only the binaries"),
        (call("vector_add"), "unplaceable", "a/fpga0 is a board"),
        (call("filter"), "unplaceable", "is the board 'U50-x', for which 'filter' has no binary"),
        (call("filtre"), "not_found", "did you mean 'filter'"),
    ],
)
def test_a_board_refuses_what_it_has_no_binary_for(fields, code, cause):
    mesh = FakeMesh("a", boards=1)
    mesh.add_kernel("filter", SOURCE, image("filter", "kv260"))
    with pytest.raises(TaskError, match=f"(?i){cause}") as caught:
        mesh.submit("t", needs={"device_type": "fpga"}, **fields)
    assert caught.value.code == code


def test_removing_a_kernel_fails_its_waiting_tasks_or_leaves_them_to_the_shipped_one():
    mesh = FakeMesh("a")
    for name in ("fir", "vector_add"):
        mesh.add_kernel(name, SOURCE)
    mesh.submit("running", **call("fir"))
    for name in ("fir", "vector_add"):
        mesh.submit(name, **call(name))
        mesh.add_kernel(name)
    assert mesh.code("fir") == "not_found" and "removed" in mesh.reports["fir"].error.message
    mesh.finish("running")
    assert mesh.reports["running"].state == "succeeded" and mesh.running["vector_add"][1].kernel is None


def test_a_waiting_task_takes_up_a_new_variant():
    mesh = FakeMesh("a", boards=1)
    mesh.add_kernel("fir", SOURCE)
    mesh.submit("busy", **call("fir"))
    assert mesh.submit("t", **call("fir")) is None
    mesh.add_kernel("fir", image("fir"))
    assert mesh.device("t") == "a/fpga0"


@pytest.mark.parametrize("returns", [True, False])
def test_after_a_failover_a_task_waits_a_while_for_its_kernel_s_file(returns):
    mesh = FakeMesh("abc")
    mesh.add_kernel("fir", SOURCE, node="c")
    mesh.take_over("b")
    mesh.join("a"), mesh.join("b")
    assert mesh.submit("t", **call("fir")) is None
    if returns:
        mesh.join("c", blobs=("text",))
        assert mesh.device("t")
    else:
        mesh.wait(6)
        assert mesh.code("t") == "data_lost"


def test_a_device_whose_file_is_lost_is_passed_over():
    mesh = FakeMesh("a", boards=1)
    mesh.add_kernel("fir", SOURCE, image("fir"))
    mesh.hear("a", StoreChanged(gone_blobs=("text",)))
    assert mesh.submit("t", **call("fir")) == "a/fpga0"
    assert "file" in mesh.explain("t").excluded[0].why


def test_a_board_is_never_shared_and_holds_one_image():
    mesh = board_mesh()
    for name in ("A1", "A2"):
        mesh.submit(name, needs={"count": 0.1}, **call("A"))
    assert drain(mesh) == ["A1", "A2"]
    for name in "BA":
        mesh.submit(name, **call(name))
        mesh.finish(name, warmup_ms=1600)
        terms = mesh.explain(name).candidates[0].terms_ms
        assert terms["warmup"] == terms["penalty"] == 1600


def test_tasks_are_grouped_by_image_and_explain_says_so():
    mesh = board_mesh()
    for name in ("A0", "B0", "A1", "B1", "A2"):
        mesh.submit(name, **call(name[0]))
    mesh.finish("A0")
    assert "first runs the tasks that want the image it holds" in mesh.explain("B0").summary
    assert "ahead of its turn" in mesh.explain("A1").summary
    assert drain(mesh) == ["A1", "A2", "B0", "B1"]


def test_a_task_is_passed_over_for_ten_reprogramming_times_at_most():
    mesh = board_mesh()
    for name in ("A0", "B0", *(f"A{i}" for i in range(1, 40))):
        mesh.submit(name, **call(name[0]))
    assert drain(mesh, run_ms=990).index("B0") == 1 + 17


def test_another_service_is_passed_over_for_one_reprogramming_time_at_most():
    mesh = board_mesh()
    for i in range(40):
        mesh.submit(f"A{i}", **call("A"))
    mesh.submit("B0", service=Service("quiet", "default", (), "1", ""), **call("B"))
    assert drain(mesh, run_ms=500).index("B0") == 1 + 4


@pytest.mark.parametrize("urgency", [{"priority": 1}, {"deadline_ms": 6000}])
def test_an_urgent_task_is_not_passed_over(urgency):
    mesh = board_mesh()
    mesh.submit("A0", **call("A"))
    mesh.submit("B0", **call("B"), **urgency)
    for i in range(1, 20):
        mesh.submit(f"A{i}", **call("A"))
    assert drain(mesh, run_ms=500).index("B0") == 1
    assert mesh.reports["B0"].state == "succeeded"


def test_a_distant_deadline_does_not_stop_the_grouping():
    mesh = board_mesh()
    for name in ("A0", "B0", "A1", "B1"):
        mesh.submit(name, deadline_ms=60_000, **call(name[0]))
    assert drain(mesh) == ["A0", "A1", "B0", "B1"]


def test_steady_load_gets_a_board_programmed_and_a_lesser_rival_does_not_take_it_back():
    mesh = FakeMesh("a", boards=1)
    for name in "AB":
        mesh.add_kernel(name, Variant(name, 100), image(name))
    on_board = []
    for i in range(400):
        name = "AB"[i % 2]
        board = mesh.submit(f"t{i}", **call(name)) == "a/fpga0"
        loads = board and on_board[-1:] != [name]
        mesh.finish(f"t{i}", run_ms=5 if board else {"A": 200, "B": 100}[name], warmup_ms=1600 * loads)
        mesh.wait(0.1)
        on_board += [name] * board
    assert set(on_board) == {"A"} and len(on_board) > 180


@pytest.mark.parametrize("seed", range(25))
def test_no_history_of_images_graphs_and_library_changes_leaves_a_task_behind(seed):
    chance, mesh = random.Random(seed), FakeMesh("ab", boards=1, gpus=1)
    services = [OPERATOR_SERVICE, Service("other", "other", (), "1", "")]
    ids = {service: [] for service in services}
    for name in "ABC":
        mesh.add_kernel(name, image(name), SOURCE)
    for _ in range(300):
        action, name = chance.random(), chance.choice("ABC")
        if action < 0.5:
            service, task_id = chance.choice(services), mesh.fresh_id()
            fields = {
                "after": chance.sample(
                    ids[service][-6:], min(len(ids[service]), chance.choice([0, 0, 1, 2]))
                ),
                "args": [{"ref": mesh.store("a", 2 * MIB)}] * (service is OPERATOR_SERVICE),
                "priority": chance.choice([0, 0, 1]),
                "deadline_ms": chance.choice([None, None, None, 9000]),
                "needs": {"device_type": chance.choice([None, "fpga"])},
            }
            mesh.submit(task_id, service=service, **fields, **call(name))
            ids[service].append(task_id)
        elif action < 0.8 and mesh.running:
            mesh.finish(chance.choice(list(mesh.running)), run_ms=chance.choice([1, 50, 3000]))
        elif action < 0.83:
            mesh.add_kernel(name, image(chance.choice("ABC")), *[SOURCE] * chance.randrange(2))
        elif action < 0.85:
            mesh.leave("b") if mesh.cluster.nodes["b"].up else mesh.join("b", boards=1)
        else:
            mesh.wait(chance.expovariate(5))
        devices = [assign.device for _, assign in mesh.running.values()]
        assert len(devices) == len(set(devices))
    mesh.wait(2)
    while mesh.running:
        mesh.finish(next(iter(mesh.running)))
    assert len(mesh.reports) == sum(map(len, ids.values())) and mesh.table.live == 0
