"""A mesh in the middle of an upgrade. The older node is today's, under an older version number."""

import numpy as np
import pytest

import edgesched
from tests import models
from tests.mesh.test_stopping import release_of


def test_features_that_an_older_node_would_misread_wait_until_it_is_upgraded_or_forgotten(site):
    a = site.add("a", "--device=gpu:1:A100")
    b = site.add("b", environment=release_of(site.folder, "0.1.0"))
    site.ready()
    model = models.scaler(site.folder / "m.onnx", 2)
    (policy := site.folder / "policy.toml").write_text('[nodes."*"]\nwatts = 100\nprice_per_kwh = 0.3\n')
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
        refused = a.cli("policy", "apply", policy)
        assert refused.returncode and "price_per_kwh needs edgesched 0.2.0" in refused.stderr

        assert a.cli("forget", "b").returncode == 0
        assert a.cli("policy", "apply", policy).returncode == 0
        for _, use in uses:
            use()
