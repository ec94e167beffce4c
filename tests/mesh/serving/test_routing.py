from tests.support.inference_drills import ReplicaFaults


def test_no_request_fails_as_replicas_and_coordinators_die_and_versions_change(site):
    load = ReplicaFaults(site).run(deadline_ms=20_000, per_s=60, between=3)
    assert load.failures == []
    assert len(load.times_ms) == 2 * 8  # both kinds of caller asked in every phase
