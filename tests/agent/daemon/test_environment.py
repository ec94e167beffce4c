import asyncio
import threading

import pytest

from edgesched_agent.capacity import watch
from edgesched_agent.config.settings import Settings
from edgesched_agent.daemon import environment


def test_a_moment_with_no_room_for_a_thread_is_only_a_warning(tmp_path, monkeypatch):
    told = []

    def refuse(_):
        raise RuntimeError("can't start new thread")

    def warn(topic, problem):
        told.append(problem)
        shortage.undo()

    async def main():
        running = asyncio.create_task(
            environment.Environment(Settings(state_dir=tmp_path)).run(warn, lambda: None)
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
