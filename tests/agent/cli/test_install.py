"""`install` and `uninstall`, below a root of the test's own."""

import os
import stat
import subprocess
import tomllib

import pytest
from click.testing import CliRunner

from edgesched import _state_dir
from edgesched._security.token import new_token
from edgesched_agent.cli.commands.install import install, uninstall
from edgesched_agent.cli.root import _edgesched
from edgesched_agent.config.exits import Failed
from edgesched_agent.config.sources import resolve
from edgesched_agent.ops.install import access

TOKEN = new_token("site").text()
UNIT, CONFIG = "etc/systemd/system/edgesched.service", "etc/edgesched/agent.toml"


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(access, "python_problem", lambda system: None)  # slow; tests/test_bundle.py has it
    (tmp_path / "root/etc").mkdir(parents=True)
    return tmp_path / "root"


def run(root, command, *args, **options):
    argv = [command.name, f"--root={root}", *map(str, args)]
    return CliRunner().invoke(_edgesched, argv, catch_exceptions=False, **options).output


def files(root):
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_mode) for path in root.rglob("*")}


def test_a_second_install_changes_nothing_and_a_later_one_keeps_the_settings(root):
    label = 'note=a "b" \\ é\x7f'
    assert "founds the mesh 'lab'" in run(root, install, "--mesh=lab", "--label", label, "--no-coordinate")
    (root / CONFIG).write_text((root / CONFIG).read_text() + "# mine\n")
    run(root, install)
    before, token, unit = files(root), (root / "etc/edgesched/token").read_text(), (root / UNIT).read_text()
    assert "founds" not in run(root, install, "--mesh=lab", "--label", label)
    assert files(root) == before and "# mine" in (root / CONFIG).read_text()

    run(root, install, env={"EDGESCHED_HTTP_PORT": "80"})
    settings = resolve({"token": token}, {}, str(root / CONFIG))
    assert (settings.labels, settings.coordinate, settings.http_port) == ({"note": label[5:]}, False, 80)
    assert (root / "etc/edgesched/token").read_text() == token
    assert "NET_BIND" not in unit and "AmbientCapabilities=CAP_NET_BIND_SERVICE" in (root / UNIT).read_text()


@pytest.mark.parametrize("source", ["stdin", "variable", "file", "config", "flag"])
def test_the_token_ends_up_in_its_own_file_alone(root, tmp_path, source):
    (tmp_path / "token").write_bytes(f"\ufeff{TOKEN}\r\n".encode())
    (tmp_path / "site.toml").write_text(f'token = "{TOKEN}"\ntls-cert = "c.pem"\ntls-key = "k.pem"\n')
    flags = {
        "stdin": ["--token-file=-"],
        "file": [f"--token-file={tmp_path}/token"],
        "config": [f"--config={tmp_path}/site.toml"],
        "flag": [f"--token={TOKEN}"],
    }.get(source, [])
    variables = {"EDGESCHED_TOKEN": TOKEN if source == "variable" else None}
    said = run(root, install, *flags, "--dry-run", input=TOKEN, env=variables)
    assert "ExecStart=" in said and list(files(root)) == [root / "etc"]
    said += run(root, install, *flags, input=TOKEN, env=variables)
    assert TOKEN not in said and ("process lists" in said) == (source == "flag")
    (holder,) = (one for one in root.rglob("*") if one.is_file() and TOKEN.encode() in one.read_bytes())
    assert holder == root / "etc/edgesched/token" and stat.S_IMODE(holder.stat().st_mode) == 0o640
    if source == "config":
        assert tomllib.loads((root / CONFIG).read_text())["tls_key"] == str(tmp_path / "k.pem")


def test_systemd_accepts_the_unit_with_the_groups_that_exist(root):
    (root / "etc/group").write_text("root:x:0:\nvideo:x:44:\nfpga:x:777:\nother:x:778:\n")
    if has_board := os.geteuid() == 0:
        (root / "dev").mkdir()
        os.mknod(root / "dev/dfl-port.0", stat.S_IFCHR | 0o660, os.stat("/dev/null").st_rdev)  # noqa: PTH116
        os.chown(root / "dev/dfl-port.0", 0, 777)
    run(root, install, "--state-dir=/srv/x/../100% mesh")
    assert f"SupplementaryGroups={'fpga ' * has_board}video\n" in (root / UNIT).read_text()
    verified = subprocess.run(["systemd-analyze", "verify", root / UNIT], capture_output=True, text=True)
    assert verified.returncode == 0 and "edgesched" not in verified.stderr, verified.stderr


def test_uninstall_keeps_data_and_another_mesh_is_refused_until_a_purge(root):
    run(root, install, "--state-dir=/srv/mesh", f"--token={TOKEN}")
    identity = _state_dir.Identity(token=TOKEN, name="a", node_credential="", operator_credential="")
    _state_dir.write_state(root / "srv/mesh/identity.json", identity)
    (root / "srv/mesh/refs").mkdir()
    (root / "srv/mesh/refs/data-x.json").write_text('{"format": 1}')
    before = files(root)
    assert "would remove" in run(root, uninstall, "--purge", "--dry-run")
    with pytest.raises(Failed, match="another token"):
        run(root, install, f"--token={new_token('site').text()}")
    assert files(root) == before
    assert "Kept" in run(root, uninstall)
    assert not list(root.rglob("edgesched.service")) and (root / "srv/mesh/refs/data-x.json").exists()
    assert "not installed" in run(root, uninstall, "--purge")
    assert not (root / "srv/mesh").exists() and not list(root.rglob("edgesched*"))


def test_installing_again_after_a_rotation_takes_the_newer_token(root):
    first = new_token("site").successor("ab" * 16)
    second, third = first.successor(first.origin), first.successor(first.origin).successor(first.origin)
    run(root, install, "--state-dir=/srv/mesh", f"--token={first.text()}")
    identity = _state_dir.Identity(token=second.text(), name="a", node_credential="", operator_credential="")
    _state_dir.write_state(root / "srv/mesh/identity.json", identity)
    (root / "srv/mesh/refs").mkdir()
    (root / "srv/mesh/refs/data-x.json").write_text('{"format": 1}')
    for flags, token in (((), second), ((f"--token={third.text()}",), third)):
        run(root, install, *flags)
        assert (root / "etc/edgesched/token").read_text() == token.text() + "\n"


def test_a_folder_with_other_files_is_neither_taken_nor_deleted(root):
    (root / "srv").mkdir()
    run(root, install, "--state-dir=/srv", f"--token={TOKEN}")
    (root / "srv/photos").mkdir()
    identity = _state_dir.Identity(token=TOKEN, name="a", node_credential="", operator_credential="")
    _state_dir.write_state(root / "srv/identity.json", identity)
    for command in ([install], [uninstall, "--purge"]):
        with pytest.raises(Failed, match="/srv holds 'photos'"):
            run(root, *command)
    assert (root / "srv/photos").exists() and (root / UNIT).exists()


def test_a_state_folder_behind_a_link_is_given_to_the_user_and_purged(root):
    (root / "etc/passwd").write_text("edgesched:x:977:977::/:/bin/false\n")
    (folder := root / "disk/mesh").mkdir(parents=True)
    (root / "var/lib").mkdir(parents=True)
    (root / "var/lib/edgesched").symlink_to("../../disk/mesh")
    run(root, install)
    assert folder.stat().st_uid == (os.geteuid() or 977)
    with pytest.raises(Failed, match="only a link"):
        run(root, install, "--state-dir=/etc/edgesched/state")
    (folder / "identity.json").write_text(TOKEN)
    run(root, uninstall, "--purge")
    assert not folder.exists() and not list(root.rglob("edgesched*"))
