"""A mesh in the middle of an upgrade. Today's code stands in for the older node and client."""

import math

import numpy as np
import pytest

import edgesched
from edgesched._sdk import client
from edgesched._wire import Submit
from tests import models
from tests.mesh.test_stopping import release_of


def test_features_that_an_older_node_would_misread_wait_until_it_is_upgraded_or_forgotten(site):
    a = site.add("a", "--device=gpu:1:A100")
    b = site.add("b", environment=release_of(site.folder, "0.1.0"))
    site.ready()
    model = models.scaler(site.folder / "m.onnx", 2)
    policy = site.folder / "policy.toml"
    pairs, a100 = np.zeros(2, [("a", "f4"), ("b", "i4")]), {"device_model": "A100"}
    with a.connect() as mesh:
        ref = mesh.put(pairs, node="a")
        uses = [
            ("needs.device_model", lambda: mesh.submit({"argv": ["true"], "needs": a100}).result(30)),
            ("a structured array", lambda: mesh.submit({"function": "size", "args": [pairs]}).result(30)),
            ("a structured array", lambda: mesh.submit({"function": "size", "args": [ref]}).result(30)),
            ("batch", lambda: mesh.deploy("m", model, batch=True)),
        ]
        for feature, use in [*uses, ("needs.device_model", lambda: mesh.deploy("m", model, needs=a100))]:
            with pytest.raises(edgesched.TaskError, match=f"{feature} needs edgesched 0.2.0 .*; upgrade b,"):
                use()
        b.kill()
        site.ready()
        for feature, price in (
            ("a negative price", "price_per_hour = { times_s = [0, 3600], values = [1, -1] }"),
            ("price_per_kwh", "price_per_kwh = 0.3"),
        ):
            policy.write_text(f'[nodes."*"]\nwatts = 100\n{price}\n')
            refused = a.cli("policy", "apply", policy)
            assert refused.returncode and f"{feature} needs edgesched 0.2.0" in refused.stderr

        assert a.cli("forget", "b").returncode == 0
        assert a.cli("policy", "apply", policy).returncode == 0
        for _, use in uses:
            use()


def test_an_older_client_gets_values_that_it_can_read_even_after_a_restart(site, monkeypatch):
    a = site.add("a")
    pairs, nested = np.ones(2, [("a", "f4"), ("b", "i4")]), [(1, 2), np.eye(2, dtype=int)]
    with a.connect() as mesh:
        args = [nested, mesh.put(pairs)]
        assert a.cli("drain", "a").returncode == 0
        newer = mesh.submit({"function": "echo", "args": args})
        newer.accepted(30)
        monkeypatch.setattr(client, "Submit", lambda number, id, body, *_, **__: Submit(number, id, body))
        older = [mesh.submit({"function": "echo", "args": one}) for one in (args, [nested], [[math.nan]])]
        for task in older:
            task.accepted(30)
        a.kill()
        a.start()
        assert a.cli("undrain", "a").returncode == 0

        listed = [[1, 2], [[1, 0], [0, 1]]]
        assert older[0].result(30).outputs == [listed, pairs.tobytes()]
        assert older[1].result(30).outputs == [listed]
        with pytest.raises(edgesched.TaskError, match=r"output 0 holds NaN.* 0\.1\.0"):
            older[2].result(30)
        exact = newer.result(30).outputs
        assert exact[0][0] == (1, 2) and exact[1].dtype == pairs.dtype
