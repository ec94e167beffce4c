import asyncio
import math
from time import monotonic

import uvloop

from edgesched_agent.process.timer import Alarm, Timer


def test_a_timer_rings_at_its_last_time_and_an_alarm_at_its_earliest():
    async def scenario():
        rings, start = asyncio.Queue(), monotonic()
        timer, cancelled = (Timer(lambda name=name: rings.put_nowait(name)) for name in ("timer", "no"))
        alarm = Alarm(lambda: rings.put_nowait("alarm"))
        cancelled.set(0)
        cancelled.cancel()
        for delay_s in (1e9, 0, 0.03):
            timer.set(delay_s)
        for at in (start + 1e9, -math.inf, math.inf):
            alarm.set(at)
        assert timer.is_set and not cancelled.is_set
        assert {await asyncio.wait_for(rings.get(), 30) for _ in range(2)} == {"alarm", "timer"}
        assert monotonic() >= start + 0.03 and not timer.is_set and rings.empty()

    uvloop.run(scenario())
