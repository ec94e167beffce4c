"""What only the coordinator knows. One node gives it, and none of it repeats a node's own series."""

from functools import partial

from edgesched._protocol.overview import Budget, Overview
from edgesched._protocol.views import ModelView, StatusView
from edgesched_agent.http.metrics.scrape import Scrape, scaled

_STATES = ("ready", "draining", "drained", "down")


def add_mesh(scrape: Scrape, overview: Overview) -> None:
    status, queue = overview.status, overview.status.queue
    scrape.gauge("mesh_epoch", "Rises with each change of coordinator.", status.epoch)
    scrape.gauge("mesh_warnings", "Warnings that `status` prints.", len(status.warnings))
    for state, count in (("waiting", queue.waiting), ("running", queue.running)):
        scrape.gauge("mesh_tasks", "Unfinished tasks.", count, state=state)
    ended = {"succeeded": queue.succeeded, "failed": queue.failed, "cancelled": queue.cancelled}
    for state, count in ended.items():
        scrape.counter("mesh_tasks_ended", "Tasks that ended under this coordinator.", count, state=state)
    scrape.gauge("mesh_longest_wait_seconds", "The age of the oldest waiting task.", overview.longest_wait_s)
    _add_nodes(scrape, status)
    _add_shortages(scrape, status)
    for budget in overview.budgets:
        _add_budget(scrape, budget)
    for model in status.models:
        _add_model(scrape, model)


def _add_nodes(scrape: Scrape, status: StatusView) -> None:
    for state in _STATES:
        count = sum(node.state == state for node in status.nodes)
        scrape.gauge("mesh_nodes", "Nodes that the mesh knows.", count, state=state)
    devices = {device.type: 0 for node in status.nodes for device in node.devices}
    for node in status.nodes:
        gauge = partial(scrape.gauge, node=node.name)
        gauge("mesh_node_up", "Whether the coordinator hears the node.", node.state != "down")
        gauge("mesh_node_rtt_seconds", "The round trip to the coordinator.", scaled(node.rtt_ms, 1000))
        for device in node.devices:
            devices[device.type] += node.state == "ready"
    for kind, count in devices.items():
        scrape.gauge("mesh_devices", "Devices on ready nodes.", count, type=kind)


def _add_shortages(scrape: Scrape, status: StatusView) -> None:
    short = status.short_of_copies
    meaning = "Refs with fewer copies than they should have, on nodes that are up."
    scrape.gauge("mesh_data_short_of_copies", meaning, sum(one.count for one in short))
    scrape.gauge("mesh_data_short_of_copies_bytes", "Their size.", sum(one.size_bytes for one in short))
    meaning = "Refs that only nodes which are down hold."
    scrape.gauge("mesh_data_unavailable", meaning, sum(one.count for one in short if not one.copies))


def _add_budget(scrape: Scrape, budget: Budget) -> None:
    gauge = partial(scrape.gauge, account=budget.account, resource=budget.resource)
    gauge("mesh_account_budget", "The devices or cores that the account is owed.", budget.budget)
    gauge("mesh_account_held", "The devices or cores that its tasks hold.", budget.held)
    gauge("mesh_account_spent_ratio", "The share of its budget charged within the window.", budget.spent)
    if budget.resource == "devices":
        scrape.gauge(
            "mesh_account_tasks_waiting", "Its waiting tasks.", budget.waiting, account=budget.account
        )


def _add_model(scrape: Scrape, model: ModelView) -> None:
    gauge = partial(scrape.gauge, model=model.name)
    meaning = "Requests whose callers got no answer by their deadline, or found no replica."
    scrape.counter("inference_missed", meaning, model.missed, model=model.name)
    ready = sum(replica.state == "ready" for replica in model.replicas)
    gauge("mesh_model_version", "The version that serves.", model.version)
    gauge("mesh_model_replicas_ready", "Replicas that take requests.", ready)
    gauge("mesh_model_replicas_wanted", "Replicas that the model should have.", model.replicas_wanted)
    gauge("mesh_model_latency_p50_seconds", "The median of the last minute.", scaled(model.p50_ms, 1000))
    gauge("mesh_model_latency_p99_seconds", "The tail of the last minute.", scaled(model.p99_ms, 1000))
