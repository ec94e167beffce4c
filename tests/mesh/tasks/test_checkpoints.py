"""Checkpoints and logs on real agents that are killed or destroyed."""

from tests.support.checkpoints import SIZE, destroy, logs, train
from tests.support.harness import wait_for
from tests.support.mesh import refusal


def test_a_lone_agent_that_is_killed_recovers_the_folder_and_retry_resumes_from_it(site, tmp_path):
    site.start("a")
    with site["a"].connect() as mesh:
        train(mesh, tmp_path, retries=0)
    site["a"].kill()
    site["a"].start()
    site.ready()
    with site["a"].connect() as mesh:
        error = refusal(mesh.task("t").result, 30)
        assert error.code == "lost" and "`edgesched retry t`" in error.message
        assert "t-retry1" in site["a"].cli("retry", "t").stdout
        assert mesh.task("t-retry1").result(30).exit_code == 0
        assert mesh.task("t-retry1").logs().stdout == f"resumed 0.1 {SIZE}\n".encode()
    assert "has not failed" in site["a"].cli("retry", "t-retry1").stderr


def test_a_log_is_whole_on_another_node_before_its_result_and_a_lost_copy_is_replaced(site):
    site.start("a", "b", "c")
    expected = "".join(f"{number}\n" for number in range(1, 700_001))
    with site["a"].connect() as mesh:
        mesh.submit({"id": "t", "argv": ["seq", "700000"], "needs": {"node": "b"}}).result(30)
        destroy(site["b"])
        assert mesh.task("t").logs().stdout.decode() == expected

    def sizes(name):
        return {path.name: path.stat().st_size for path in site[name].state_dir.glob("logs/*/[0-9]*")}

    wait_for(lambda: sizes("a") == sizes("c"), "the lost copy to be replaced")
    destroy(site["c"])
    assert logs(site["a"]) == expected


def test_retry_says_how_to_move_a_command_whose_node_is_forgotten(site):
    site.start("a", "b")
    assert site["a"].cli("run", "--id=t", "--node=b", "--", "false").returncode == 1
    destroy(site["b"])
    wait_for(lambda: site["a"].cli("forget", "b").returncode == 0, "b to be forgotten")
    assert "give --node" in site["a"].cli("retry", "t").stderr
    assert site["a"].cli("retry", "t", "--node=a").returncode == 0
