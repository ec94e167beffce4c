"""A member's part in replicating the ledger: it offers its rows to a new coordinator, then stores more."""

import asyncio
import logging

from edgesched._protocol.wire import Commit, Committed, More, Offer, Release
from edgesched._transport.link import Link
from edgesched_agent.node.warnings import Warn
from edgesched_agent.storage.ledger_file import LedgerDamaged, LedgerFile, LedgerUnwritable

log = logging.getLogger(__name__)

_REOPEN_S = 5.0
Requests = asyncio.Queue[More | Commit | Release]  # one of each at most


async def hold_ledger(ledger: LedgerFile, link: Link, requests: Requests, warn: Warn) -> None:
    """Serves one link. Where the rows must be offered again, it ends that link."""
    try:
        async for rows, is_last in ledger.pages():
            link.send(Offer(tuple(rows), last=is_last))
            if not is_last:
                await requests.get()
        await _write_all(ledger, link, requests)
    except LedgerDamaged:
        link.abort("this node's ledger was damaged")  # so that the coordinator fills the new one
    except LedgerUnwritable as error:
        link.send(Offer((), last=True))
        # Rows that were not offered must not be overwritten, so this node stores none meanwhile.
        problem: str | None = f"cannot open its ledger: {error}"
        while problem:
            warn("unreadable ledger", problem)
            try:
                async with asyncio.timeout(_REOPEN_S):
                    request = await requests.get()
            except TimeoutError:
                request = None
            if (problem := await ledger.open()) and isinstance(request, Commit):
                link.send(Committed(request.number, problem))
        warn("unreadable ledger", None)
        link.abort("this node can read its ledger again")


async def _write_all(ledger: LedgerFile, link: Link, requests: Requests) -> None:
    logged = None
    while True:
        request, problem = await requests.get(), None
        try:
            if isinstance(request, Commit):
                await ledger.commit(request.rows, request.drops)
            elif isinstance(request, Release):
                await ledger.clear()
        except LedgerUnwritable as error:
            problem = f"cannot write its ledger: {error}"
        if problem != logged:
            logged = problem
            log.warning("this node %s", problem or "can write its ledger again")
        if isinstance(request, Commit):
            link.send(Committed(request.number, problem))
