"""A warm worker answers as a new one would, but for its modules' globals."""

import os
import random
import sys

import numpy as np
import pytest

from tests.support import models
from tests.support.harness import Site
from tests.support.mesh import refusal
from tests.support.pool import PoolHarness, as_json, call
from tests.support.pool_fixtures import NO_OPENCL
from tests.support.replica_worker import Worker

MODULE = """
import ctypes, decimal, gc, io, locale, math, os, random, resource, signal, socket, sys, tempfile
import contextvars, csv, time, warnings
import numpy as np

CALLS = []
NOTE = contextvars.ContextVar("note", default=None)
os.environ["SET_AT_IMPORT"] = "1"
decimal.getcontext().prec = 9

def run(code, expression):
    CALLS.append(1)
    exec(code)
    return repr(eval(expression)), len(CALLS)

async def run_async(code, expression):
    return run(code, expression)
"""
LEFT_BEHIND = {
    "os.chdir('/')": "os.getcwd()",
    "os.chdir(gone := tempfile.mkdtemp()); os.rmdir(gone)": "os.path.exists('own.py')",
    "os.environ['NEW'] = '1'; del os.environ['SET_AT_IMPORT']": "os.popen('echo $NEW/$SET_AT_IMPORT').read()",
    "os.environ['TZ'] = 'XYZ-7:13'; time.tzset()": "time.localtime(0)",
    "os.umask(0o123)": "os.popen('umask').read()",
    "sys.path.insert(0, '/')": "sys.path",
    "sys.setrecursionlimit(99)": "sys.getrecursionlimit()",
    "sys.stdout = io.StringIO()": "type(sys.stdout)",
    "np.seterr(all='raise')": "np.geterr()",
    "np.set_printoptions(precision=1)": "np.array([1 / 3])",
    "decimal.getcontext().prec = 2": "decimal.Decimal(1) / 3",
    "warnings.simplefilter('error')": "warnings.filters",
    "locale.setlocale(locale.LC_ALL, 'C.UTF-8')": "locale.setlocale(locale.LC_ALL)",
    "signal.signal(signal.SIGUSR1, signal.SIG_IGN)": "signal.getsignal(signal.SIGUSR1)",
    "signal.pthread_sigmask(signal.SIG_BLOCK, [2])": "signal.pthread_sigmask(signal.SIG_BLOCK, [])",
    "signal.alarm(100)": "signal.getitimer(signal.ITIMER_REAL)",
    "resource.setrlimit(7, (99, resource.getrlimit(7)[1]))": "resource.getrlimit(7)",
    "socket.setdefaulttimeout(1)": "socket.getdefaulttimeout()",
    "gc.disable()": "gc.isenabled()",
    # Toward zero, on x86-64 and on ARM.
    "[ctypes.CDLL(None).fesetround(mode) for mode in (0xC00, 0xC00000)]": "(float('1') / 10).hex()",
    "NOTE.set(1)": "NOTE.get()",
    "math.pi = 3": "math.pi",
    "np.pi = np.ones(2)": "np.pi",
    "import builtins; builtins.round = int": "round(1.9)",
    "import builtins; builtins.added = 1": "'added' in __builtins__",
    "sys.argv.append('-v')": "sys.argv",
    "csv.field_size_limit(5)": "csv.field_size_limit()",
    "np.random.set_bit_generator(np.random.PCG64(1))": "type(np.random.get_bit_generator())",
    "tempfile.tempdir = '/'": "tempfile.gettempdir()",
}
FUNCTIONS = {"run": "own:run", "run_async": "own:run_async", "other": "other:run"}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "own.py").write_text(MODULE)
    (folder / "other.py").write_text(MODULE + "random.seed(5); np.random.seed(5)")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        harness = PoolHarness(NO_OPENCL, tmp_path_factory.mktemp("spool"), FUNCTIONS)
        yield harness
        harness.close()


def run(harness, code, expression, function="run"):
    """What the expression gives after the code, and how many calls the module has had."""
    return harness.values(call(function, as_json(code), as_json(expression)))


@pytest.mark.parametrize("function", ["run", "run_async"])
@pytest.mark.parametrize(("code", "expression"), LEFT_BEHIND.items())
def test_what_a_call_does_to_the_process_is_undone_and_its_globals_stay(own, code, expression, function):
    before, calls = run(own, "", expression, function)
    assert run(own, code, expression, function)[0] != before
    assert run(own, "", expression, function) == [before, calls + 2]


def test_what_the_import_did_stays_and_a_call_that_raises_is_undone_too(own):
    own.fails(call("run", as_json("os.environ.clear()"), as_json("1 / 0")), "raised")
    assert run(own, "", "os.environ['SET_AT_IMPORT'], decimal.getcontext().prec")[0] == "('1', 9)"


DRAW = "random.random(), np.random.rand()"


def test_a_seed_that_a_call_sets_ends_with_it(own):
    seen = [eval(run(own, code, DRAW)[0]) for code in ("random.seed(1); np.random.seed(1)", "", "") * 2]
    assert seen[0] == seen[3] and len({number for pair in seen for number in pair}) == 10


def test_the_numbers_that_an_import_seeded_run_on_whatever_seeds_calls_set(own):
    python, numpy = random.Random(5), np.random.RandomState(5)
    put_back = (
        "a, b = random.getstate(), np.random.get_state(); random.seed(1); np.random.seed(1);"
        "random.setstate(a); np.random.set_state(b)"
    )
    for code in ("", "", put_back, put_back, ""):
        assert eval(run(own, code, DRAW, "other")[0]) == (python.random(), numpy.rand())
        run(own, "random.seed(1); np.random.seed(1)", DRAW, "other")


@pytest.mark.parametrize("function", ["run", "run_async"])
def test_what_an_import_in_a_call_did_stays_and_what_the_call_did_does_not(folder, new_harness, function):
    (folder / "own.py").write_text(MODULE)
    (folder / "late.py").write_text(
        "import decimal, math, os, random, sys, numpy as np\n"
        "os.environ['UNIT'] = 'mm'; sys.path.append('/vendor'); decimal.getcontext().prec = 2\n"
        "np.seterr(divide='raise'); math.e = 2; random.seed(5)"
    )
    harness, stream = new_harness(FUNCTIONS), random.Random(5)
    around = "os.environ['MINE'] = '1'; sys.path.append('/mine'); math.pi = 3; np.seterr(over='raise')"
    seen = (
        "os.getenv('UNIT'), '/vendor' in sys.path, decimal.getcontext().prec, np.geterr()['divide'], math.e,"
        "random.random(), os.getenv('MINE'), '/mine' in sys.path, np.geterr()['over'], int(math.pi * 10)"
    )
    for code, calls_own in (
        (f"{around}; import late", ("1", True, "raise", 30)),
        ("import late", (None, False, "warn", 31)),
    ):
        got = eval(run(harness, code, seen, function)[0])
        assert got == ("mm", True, 2, "raise", 2, stream.random(), *calls_own)


def test_a_rounding_mode_that_the_import_set_holds_for_every_call(folder, new_harness):
    (folder / "app.py").write_text(
        "import ctypes\n"
        "[ctypes.CDLL(None).fesetround(mode) for mode in (0xC00, 0xC00000)]\n"
        "def f(): return (float('1') / 10).hex()"
    )
    harness = new_harness({"f": "app:f"})
    assert harness.values(call("f")) == harness.values(call("f")) == ["0x1.9999999999999p-4"]


def test_a_patch_to_a_module_that_only_the_function_imports_is_undone(folder, new_harness):
    (folder / "app.py").write_text("def f():\n    import math\n    math.pi += 1\n    return int(math.pi)")
    harness = new_harness({"f": "app:f"})
    assert [harness.values(call("f")) for _ in range(2)] == [[4], [4]]


def test_more_modules_than_the_limit_of_idle_workers_all_stay_warm(folder, new_harness):
    for name in "ab":
        (folder / f"{name}.py").write_text("import itertools\nf = itertools.count().__next__")
    harness = new_harness({"a": "a:f", "b": "b:f"})
    harness.pool.max_idle = 1
    assert [harness.values(call(name))[0] for name in "ababab"] == [0, 0, 1, 1, 2, 2]


def test_one_function_cannot_patch_another(own):
    run(own, "import hashlib; hashlib.md5 = None", "0")
    assert "md5" in run(own, "import hashlib", "hashlib.md5", "run_async")[0]
    run(own, "import msgspec; msgspec.patched = True", "0")
    assert run(own, "import msgspec", "hasattr(msgspec, 'patched')", "other")[0] == "False"


def test_what_cannot_be_undone_takes_a_new_worker(own):
    before = run(own, "", "resource.getrlimit(7)")[0]
    run(own, "resource.setrlimit(7, (99, 99)); os.getuid() or os.setuid(65534)", "0")
    assert run(own, "", "resource.getrlimit(7)") == [before, 1]
    run(own, "sys.stdout.close()", "0")
    assert run(own, "", "print()") == ["None", 1]


EDITED = """
import json, pathlib
from package import helper

SETTING = json.loads(pathlib.Path("setting.json").read_text())
CALLS = []

def f(*_):
    import late
    CALLS.append(1)
    pathlib.Path("input.txt").read_text()
    return [1, helper.N, SETTING, late.N, len(CALLS)]
"""


@pytest.fixture
def folder(tmp_path, new_harness, monkeypatch):
    (tmp_path / "package").mkdir()
    files = {"edited.py": EDITED, "package/helper.py": "N = 1", "setting.json": "1"}
    files |= {"late.py": "N = 1 * int(open('late.txt').read())", "late.txt": "1"}
    for name, text in (files | {"package/__init__.py": "", "input.txt": "1"}).items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    return tmp_path


def edit(path, old, new):
    """Keeps the size and the time, by which Python judges its cache of compiled code."""
    before = path.stat()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def check_edits(folder, ask, refusal):
    assert ask() == [1, 1, 1, 1, 1]
    edit(folder / "input.txt", "1", "2")
    assert ask() == [1, 1, 1, 1, 2]
    edit(folder / "edited.py", "[1,", "[2,")
    assert ask() == [2, 1, 1, 1, 1]
    edit(folder / "package/helper.py", "1", "2")
    assert ask() == [2, 2, 1, 1, 1]
    edit(folder / "setting.json", "1", "2")
    assert ask() == [2, 2, 2, 1, 1]
    edit(folder / "late.py", "1", "2")
    assert ask() == [2, 2, 2, 2, 1]
    edit(folder / "late.txt", "1", "2")
    assert ask() == [2, 2, 2, 4, 1]
    edit(folder / "package/helper.py", "2", "(")
    assert "SyntaxError" in refusal()
    edit(folder / "package/helper.py", "(", "3")
    assert [ask(), ask()] == [[2, 3, 2, 4, 1], [2, 3, 2, 4, 2]]


def test_a_function_follows_the_files_that_it_was_made_from(folder, new_harness):
    harness = new_harness({"f": "edited:f"})
    check_edits(
        folder, lambda: harness.values(call("f"))[0], lambda: harness.fails(call("f"), "build_failed")
    )


def test_so_does_a_models_post_while_its_replica_stays_loaded(folder):
    path = models.scaler(folder / "m.onnx", 2)
    with Worker(path, os.environ | {"PYTHONPATH": str(folder)}, post="edited:f") as worker:

        def ask():
            return eval(worker.infer(np.ones(4, "f").tobytes()))

        check_edits(folder, ask, lambda: refusal(ask).message)


def test_what_pre_does_to_the_process_reaches_neither_post_nor_the_next_request(folder):
    (folder / "both.py").write_text(
        "import os\n"
        "def pre(raw):\n    os.environ['N'] = os.environ.get('N', '') + '1'\n"
        "    return [[len(os.environ['N'])] * 4]\n"
        "def post(outputs):\n    return [outputs['y'][0, 0], os.environ.get('N')]\n"
    )
    path = models.scaler(folder / "m.onnx", 2)
    with Worker(path, os.environ | {"PYTHONPATH": str(folder)}, pre="both:pre", post="both:post") as worker:
        assert [worker.infer(b"") for _ in range(2)] == [b"[2.0,null]"] * 2


def test_a_release_that_is_swapped_by_a_link_is_followed(folder, new_harness, monkeypatch):
    for number in "12":
        (folder / number).mkdir()
        (folder / number / "app.py").write_text(f"def f(): return {number}")
    monkeypatch.setenv("PYTHONPATH", f"{folder / 'current'}:{os.environ.get('PYTHONPATH', '')}".rstrip(":"))
    harness = new_harness({"f": "app:f"})
    for number in "12":
        (folder / "current").unlink(missing_ok=True)
        (folder / "current").symlink_to(number)
        assert harness.values(call("f")) == [int(number)]


def test_an_installed_package_that_is_upgraded_is_followed(folder, new_harness, monkeypatch):
    monkeypatch.setenv("PYTHONUSERBASE", str(folder / "user"))
    packages = folder / f"user/lib/python3.{sys.version_info.minor}/site-packages"
    (packages / "library").mkdir(parents=True)
    (folder / "app.py").write_text(
        f"import sys; sys.path.append({str(packages)!r})\nimport library\ndef f(): return library.N"
    )
    harness = new_harness({"f": "app:f"})
    for number in (1, 10):
        (packages / "library/__init__.py").write_text(f"N = {number}")
        (packages / f"library-{number}.dist-info").mkdir()
        assert harness.values(call("f")) == harness.values(call("f")) == [number]


def test_a_replica_starts_again_for_an_upgraded_package_and_loses_no_request(folder, monkeypatch):
    monkeypatch.setenv("PYTHONUSERBASE", str(folder / "user"))
    packages = folder / f"user/lib/python3.{sys.version_info.minor}/site-packages"
    (packages / "library").mkdir(parents=True)
    (packages / "library/__init__.py").write_text("N = 1")
    (folder / "app.py").write_text(
        f"import sys; sys.path.append({str(packages)!r})\nimport library\ndef post(_): return library.N"
    )
    monkeypatch.setenv("PYTHONPATH", str(folder))
    with Site(folder) as site, site.add("a", "--function=post=app:post").connect() as mesh:
        mesh.deploy("m", models.scaler(folder / "m.onnx", 2), post="post")
        assert mesh.model("m").call(bytes(16)) == b"1"
        (packages / "library/__init__.py").write_text("N = 10")
        (packages / "library-10.dist-info").mkdir()
        assert mesh.model("m").call(bytes(16)) == b"10"


def test_a_file_that_appears_or_that_numpy_read_counts_but_the_imports_own_log_does_not(folder, new_harness):
    (folder / "app.py").write_text(
        "import numpy as np\n"
        "CALLS, N = [], float(np.loadtxt('input.txt'))\n"
        "try: N = int(open('override.txt').read())\n"
        "except FileNotFoundError: pass\n"
        "open('log.txt').read()\n"
        "LOG = open('log.txt', 'a', buffering=1)\n"
        "def f():\n    CALLS.append(LOG.write('called\\n'))\n    return N, len(CALLS)"
    )
    (folder / "log.txt").touch()
    harness = new_harness({"f": "app:f"})
    assert [harness.values(call("f")) for _ in range(2)] == [[1, 1], [1, 2]]
    edit(folder / "input.txt", "1", "2")
    assert harness.values(call("f")) == [2, 1]
    (folder / "override.txt").write_text("3")
    assert harness.values(call("f")) == [3, 1]
