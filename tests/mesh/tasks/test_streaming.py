"""A command's output, while the mesh changes under it."""

import shutil
import subprocess

from tests.support.harness import COMMAND, clean_environment, wait_for

# Counts until it is told to stop, and then says how far it came.
SCRIPT = """
trap 'echo "last $n"; exit' TERM
n=0
while [ $n -lt 6000 ] && [ ! -e "$0/stop" ]; do n=$((n + 1)); echo "$EDGESCHED_ATTEMPT $n"; sleep 0.01; done
echo "last $n"
"""


def _has_first_line(path):
    return path.is_file() and b"1 1\n" in path.read_bytes()


def test_no_line_is_lost_or_repeated_through_a_failover_and_a_preemption(site, tmp_path):
    site.add("a")
    site.add("b", "--label=works=yes")
    site.add("c", "--label=works=yes")
    assert site.ready()["coordinator"] == "a"
    argv = [*COMMAND, "--state-dir", site["b"].state_dir, "run", "--id=count", "--label=works=yes"]
    argv += ["--min-runtime=0", "--", "sh", "-c", SCRIPT, tmp_path]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(argv, env=clean_environment(), **pipes) as run:
        try:
            lines = [run.stdout.readline()]
            assert lines == ["1 1\n"]
            site["a"].kill()
            site.ready()
            with site["b"].connect() as mesh:
                first = mesh.explain("count")["task"]["node"]
            assert site["b"].cli("drain", first).returncode == 0
            while lines[-1] not in ("2 1\n", ""):
                lines.append(run.stdout.readline())
        finally:
            (tmp_path / "stop").touch()
        lines += run.stdout.readlines()
        remarks = run.stderr.read()
    (second,) = {"b", "c"} - {first}
    assert run.returncode == 0, remarks
    told = (f"starts on {first}\n", "was preempted", f"starts again on {second}\n")
    assert sorted(told, key=remarks.index) == list(told)
    expected = []
    for attempt, last in enumerate((line for line in lines if line.startswith("last")), start=1):
        count = int(last.split()[1])
        unsaid = f"{attempt} {count}\n" not in lines  # the signal came between counting and saying
        expected += [*(f"{attempt} {n}\n" for n in range(1, count + 1 - unsaid)), last]
    assert lines == expected

    site[first].kill()
    copied = site[second].cli("logs", "count")
    assert (copied.returncode, copied.stdout) == (0, "".join(lines)), copied.stderr
    site[second].kill()
    kept = site[second].state_dir / "logs"
    (copy,) = {kept / one.relative_to(kept).parts[0] for one in kept.rglob("*") if _has_first_line(one)}
    shutil.rmtree(copy) if copy.is_dir() else copy.unlink()
    site[second].start()
    site.ready()
    partial = site[second].cli("logs", "count")
    assert partial.returncode == 1 and f"the log on {first} cannot be read" in partial.stderr
    assert partial.stdout == "".join(lines[lines.index("2 1\n") :])
    site[first].start()
    wait_for(lambda: site[second].cli("logs", "count").stdout == "".join(lines), "the whole log")
