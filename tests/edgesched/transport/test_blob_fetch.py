"""What a reader is told when no holder supplies a blob."""

import asyncio

import pytest

from edgesched._errors import TaskError
from edgesched._protocol.wire import Holder, Source
from edgesched._transport import blob_fetch


@pytest.mark.parametrize(("refusal", "code"), [("overloaded", "overloaded"), ("not_found", "data_lost")])
def test_data_that_waits_for_room_on_its_node_is_not_called_lost(monkeypatch, refusal, code):
    async def refuse(*_):
        raise TaskError(refusal, "its reason")

    monkeypatch.setattr(blob_fetch, "dial", refuse)
    source = Source("made-00", 9, (Holder("a", ()),))
    with pytest.raises(TaskError, match=rf"^{code}: no node could supply data-0 \(a: its reason\)"):
        asyncio.run(blob_fetch.fetch_blob(None, source, "data-0", list))
