import asyncio
import threading

import pytest

from edgesched_agent.process.threads import threaded


def test_a_stuck_call_is_waited_for_again_and_its_late_answer_is_not_lost():
    released, calls = threading.Event(), []

    def call():
        calls.append(len(calls))
        released.wait(30)
        return calls[-1]

    async def story():
        ask = threaded(call)
        for _ in range(3):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(ask(), 0.01)
        released.set()
        return [await ask(), await ask()]

    assert asyncio.run(story()) == [0, 1]


def test_an_error_is_raised_once_and_the_next_call_starts_afresh():
    divisors = iter([0, 2])

    async def story():
        ask = threaded(lambda: 4 / next(divisors))
        with pytest.raises(ZeroDivisionError):
            await ask()
        return await ask()

    assert asyncio.run(story()) == 2
