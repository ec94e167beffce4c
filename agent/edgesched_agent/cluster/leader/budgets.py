"""The policy, and what accounts have used under it."""

from __future__ import annotations

import asyncio
import contextlib
import math
import secrets
import time
from itertools import pairwise
from typing import TYPE_CHECKING

from msgspec.structs import replace

from edgesched._errors import TaskError
from edgesched._protocol.records import OPERATOR, Rules, Service
from edgesched._protocol.usage import PolicyView, UsageView
from edgesched._protocol.wire import ApplyPolicy, GetPolicy, GetUsage
from edgesched._spec.policy import Policy
from edgesched._text import quoted
from edgesched_coordinator.tasks.permissions import require_operator
from edgesched_coordinator.usage.records import OWED, SHEETS, Line, report_every_s
from edgesched_coordinator.usage.report import statement
from edgesched_coordinator.usage.writer import Writer

if TYPE_CHECKING:
    from edgesched_agent.cluster.leader.leader import Leader

_OFFERS_S = 5.0
_FILING_S = 1.0  # a ledger that cannot be written must not hold up a report


class Budgets:
    def __init__(self, leader: Leader) -> None:
        self._leader = leader
        self._registry = leader.node.records.registry
        self._reckoning = asyncio.Lock()

    async def run(self) -> None:
        """Counts what accounts are owed, which no node knows."""
        scheduler, writer = self._leader.scheduler, Writer(f"owed-{secrets.token_hex(8)}")
        await self._leader.opened.wait()
        while True:
            since, window_s = time.monotonic(), self._registry.policy().window_s
            await asyncio.sleep(report_every_s(window_s))
            now = time.monotonic()
            lines = [
                Line(account, OWED, False, False, False, devices * (now - since))
                for account, devices in scheduler.sharing.owed().items()
                if devices
            ]
            if lines:
                scheduler.book.merge(writer.add(lines, since, now, time.time(), window_s), now)

    async def answer(self, service: Service, request: ApplyPolicy | GetPolicy | GetUsage) -> object:
        await self._leader.gathered()
        if isinstance(request, GetUsage):
            return await self._usage(service, request)
        if isinstance(request, ApplyPolicy):
            require_operator(service, "apply a policy")
            await self._leader.publish(Rules(await asyncio.to_thread(_checked, request.policy)))
        return self._policy_view(service)

    def _policy_view(self, service: Service) -> PolicyView:
        """A service is shown its own accounts, and those above them."""
        policy, budgets = self._registry.policy(), self._leader.scheduler.sharing.budgets()
        accounts = {
            name: account
            for name, account in policy.accounts.items()
            if service.reaches(name) or service.account.startswith(f"{name}/")
        }
        shown = {name: budgets.get(name, 0.0) for name in accounts}
        nodes = sorted(self._leader.scheduler.cluster.nodes)
        return PolicyView(replace(policy, accounts=accounts), budgets[""], shown, nodes)

    async def _usage(self, service: Service, request: GetUsage) -> UsageView:
        edges_s, account = request.edges_s, request.account
        if len(edges_s) == 1 or not all(-math.inf < a < b < math.inf for a, b in pairwise(edges_s)):
            raise TaskError("invalid", "the periods' edges must be two or more rising times")
        if account and not service.reaches(account):
            raise TaskError("forbidden", f"the service {service.name!r} does not reach {quoted(account)}")
        if account is None and service.name != OPERATOR:
            account = service.account

        def is_shown(name: str) -> bool:
            return not account or name == account or name.startswith(f"{account}/")

        scheduler = self._leader.scheduler
        await self._catch_up()
        async with self._reckoning:
            window_s, wall_s = self._registry.policy().window_s, time.time()
            periods = await asyncio.to_thread(
                statement,
                scheduler.book.sheets(),
                edges_s or (wall_s - window_s, wall_s),
                scheduler.sharing.budgets(),
                is_shown,
                wall_s - time.monotonic(),
                by_age=not edges_s,
            )
        return UsageView(window_s, periods)

    async def _catch_up(self) -> None:
        """Returns once the book has all that was used before the call, and the ledger has the book."""
        leader, scheduler = self._leader, self._leader.scheduler
        latest = time.monotonic() + _OFFERS_S
        while scheduler.replication.offering and time.monotonic() < latest:
            await asyncio.sleep(0.02)
        await leader.heard_by_all()
        every_s = report_every_s(self._registry.policy().window_s)
        # Only a node that has reported lately can be holding anything back.
        if (wait_s := scheduler.book.changed_at + every_s + 0.02 - time.monotonic()) > 0:
            await asyncio.sleep(wait_s)
            await leader.heard_by_all()
        filed: asyncio.Queue[int] = asyncio.Queue()
        sheets = scheduler.book.take_unfiled(time.monotonic())
        for sheet in sheets:
            scheduler.replication.write((SHEETS, sheet), filed.put_nowait)
        scheduler.wake(time.monotonic())
        leader.flush()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FILING_S):
                for _ in sheets:
                    await filed.get()


def _checked(policy: Policy) -> Policy:
    """By the rules for a policy file, whichever client sent it."""
    from edgesched_agent.config.policy.reader import checked_policy

    try:
        return checked_policy(policy)
    except ValueError as error:
        raise TaskError("invalid", str(error)) from None
