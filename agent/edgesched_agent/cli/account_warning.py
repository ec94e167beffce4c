"""Warns of an account that no budget covers. That is allowed, but is most often a typing mistake."""

import contextlib

from edgesched._errors import TaskError, Unreachable
from edgesched._protocol.usage import PolicyView
from edgesched._protocol.wire import GetPolicy
from edgesched._sdk.connection import Connection
from edgesched._text import quoted, suggestion
from edgesched_agent.config.escaping import remark

_PATIENCE_S = 2.0


async def warn_if_unlisted(connection: Connection, account: str) -> None:
    """Says nothing if the policy cannot be had: a warning is not worth failing for."""
    with contextlib.suppress(TaskError, Unreachable):
        listed = (await connection.call(GetPolicy(), PolicyView, _PATIENCE_S)).policy.accounts
        if listed and account.partition("/")[0] not in listed:
            remark(
                f"warning: the policy lacks the account {quoted(account)}, so it has only what the budgets "
                f"leave{suggestion(account, listed)}"
            )
