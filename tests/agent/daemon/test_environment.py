import asyncio
import threading

import pytest

from edgesched._state_dir import IDENTITY_FILE
from edgesched_agent.capacity import watch
from edgesched_agent.config.settings import Settings
from edgesched_agent.daemon import environment
from edgesched_agent.process import folder_checks
from edgesched_agent.storage.formats import foreign_name


def test_a_moment_with_no_room_for_a_thread_is_only_a_warning(tmp_path, monkeypatch):
    told = []

    def refuse(_):
        raise RuntimeError("can't start new thread")

    def warn(topic, problem):
        told.append(problem)
        shortage.undo()

    async def main():
        running = asyncio.create_task(
            environment.Environment(Settings(state_dir=tmp_path), warn).run(lambda: None)
        )
        while None not in told and not running.done():
            await asyncio.sleep(0.01)
        assert running.cancel(), running.exception()

    monkeypatch.setattr(environment, "_AGAIN_S", 0.01)
    with monkeypatch.context() as shortage:
        shortage.setattr(threading.Thread, "start", refuse)
        asyncio.run(main())
    assert "can't start new thread" in told[0]


def test_devices_are_looked_for_again_after_such_a_moment(monkeypatch):
    errors = [RuntimeError("can't start new thread"), OSError("too many open files"), EOFError()]

    def refuse(_):
        raise errors.pop(0)

    monkeypatch.setattr(watch, "_LOOK_S", 0)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(EOFError):
        asyncio.run(anext(watch.DeviceWatch("a", ()).probes()))


def test_the_spare_folders_that_an_agent_makes_are_known_as_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "folder_fault", lambda folder, **_: "is read-only")
    monkeypatch.setattr(environment, "_has_pocl", lambda: True)
    monkeypatch.setattr(folder_checks, "folder_fault", lambda folder, **_: None)
    (tmp_path / IDENTITY_FILE).touch()
    found = environment.survey(Settings(state_dir=tmp_path), {}, make=True)
    made = {str(path) for path in tmp_path.iterdir() if path.is_dir()}
    assert made == {found.variables["TMPDIR"], found.variables["POCL_CACHE_DIR"]}
    assert foreign_name(tmp_path) is None
    (tmp_path / "photos").mkdir()
    assert foreign_name(tmp_path) == "photos"
