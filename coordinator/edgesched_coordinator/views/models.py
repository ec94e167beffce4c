"""Models, as `status` and `model list` show them."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, get_args

from edgesched._protocol.views import ModelView, ReplicaView
from edgesched._spec.models import Outcome
from edgesched_coordinator.deployments.candidates import sites_on, why_no_room
from edgesched_coordinator.deployments.group import Group
from edgesched_coordinator.deployments.replica_planner import ReplicaPlanner
from edgesched_coordinator.deployments.traffic import Tally
from edgesched_coordinator.state.cluster_state import ClusterState


def model_view(planner: ReplicaPlanner, cluster: ClusterState, group: Group, now: float) -> ModelView:
    version, outcomes = group.version, cluster.outcomes.get(group.model, Counter())
    replicas = [
        ReplicaView(
            node=node.name,
            device=replica.device,
            state=replica.state,
            provider=replica.provider or None,
            threads=replica.threads or None,
            run_ms=replica.run_ms and round(replica.run_ms, 3),
            largest_batch=replica.largest_batch,
            cannot_move=group.stuck if node.draining else None,
            **_figures(planner.replicas.get(replica.id, Tally()), now),
        )
        for node, replica in sorted(group.placed, key=lambda placed: placed.replica.device)
    ]
    return ModelView(
        name=group.model,
        version=version.number,
        earlier_versions=[earlier.number for earlier in cluster.models[group.model].versions[1:]],
        size_bytes=sum(file.size_bytes for file in version.files),
        pre=version.pre,
        post=version.post,
        inputs=list(version.signature.inputs),
        outputs=list(version.signature.outputs),
        replicas_wanted=group.wanted,
        replicas=replicas,
        counted_s=round(now - planner.since, 1),
        problem=group.problem.message if group.problem else None,
        batch=version.batch,
        warnings=list(_warnings(group)),
        **_figures(planner.models.get(group.model, Tally()), now)
        | {outcome: outcomes[outcome] for outcome in get_args(Outcome)},
    )


def _warnings(group: Group) -> Iterator[str]:
    on_gpus = {placed.node.name for placed in group.ready if placed.site.device.type == "gpu"}
    failed = [one for (node, kind, _), one in group.failures.items() if kind == "gpu" and node not in on_gpus]
    on_cpus = [placed for placed in group.ready if placed.site.device.type == "cpu"]
    causes = [backoff.failure.message for backoff in failed] or [
        why
        for placed in on_cpus
        for site in sites_on(placed.node, group.version)
        if site.device.type == "gpu" and (why := why_no_room(site, group.hold_on(site)))
    ]
    if causes and on_cpus:
        cpus = ", ".join(sorted(placed.replica.device for placed in on_cpus))
        yield f"it runs on a CPU ({cpus}), since {causes[-1]}"
    for _, replica in group.placed:
        if replica.unbatchable:
            yield f"{replica.device} no longer batches it, since {replica.unbatchable}"


def _figures(tally: Tally, now: float) -> dict[str, Any]:
    median_ms, tail_ms = tally.latency_ms(0.5, now), tally.latency_ms(0.99, now)
    return {
        "rate_per_s": round(tally.rate_per_s(now), 2),
        "p50_ms": median_ms and round(median_ms, 3),
        "p99_ms": tail_ms and round(tail_ms, 3),
        "answered": tally.answered,
        "missed": tally.missed,
        "failed": tally.failed,
    }
