"""This node at this moment, from what the agent knows already."""

import time
from collections import Counter
from functools import partial

from edgesched._protocol.advert import Advert, Device, DeviceLoad, DeviceState
from edgesched_agent.http.metrics.scrape import Scrape, scaled
from edgesched_agent.node.advertiser import Advertiser
from edgesched_agent.node.uplink import Uplink
from edgesched_agent.runner.runner import Runner
from edgesched_agent.serving.node_serving import NodeServing


def add_node(
    mesh: str, advertiser: Advertiser, uplink: Uplink, runner: Runner, serving: NodeServing, scrape: Scrape
) -> None:
    advert = advertiser.advert()
    profile, load = advert.profile, advert.load
    gauge = partial(scrape.gauge, node=profile.name)
    gauge("node_info", "The agent's version and mesh.", 1, version=profile.version, mesh=mesh)
    gauge("node_joined", "Whether the node has a coordinator.", uplink.joined.is_set())
    gauge("node_coordinating", "Whether it is the coordinator.", uplink.coordinator == profile.addresses)
    gauge("node_warnings", "The node's own warnings, which `status` prints.", len(advert.warnings))
    gauge("node_faults", "Health checks that the node fails. With any, it is drained.", len(advert.faults))
    gauge("node_cpus", "The host's cores.", profile.cpus)
    gauge("node_cpu_load_ratio", "How busy the host's cores are.", load.cpu_percent / 100)
    gauge("node_memory_bytes", "The host's memory.", profile.memory_bytes)
    gauge("node_memory_used_bytes", "The host's memory in use.", load.memory_used_bytes)
    gauge("node_temperature_celsius", "The host's temperature.", load.temperature_c)
    gauge("node_disk_free_bytes", "Free space for the state folder.", load.disk_free_bytes)

    attempts, workers = runner.attempts, runner.pool.living
    assigns = (one.assign for one in attempts.report(time.monotonic()) if not one.finished)
    running = Counter(device for one in assigns for device in (one.device, *one.demand.others))
    gauge("node_cpus_reserved", "The cores that tasks hold.", attempts.reservations.cpus)
    processes = Counter((worker.group[2], worker.is_idle) for worker in workers)
    for device in profile.devices:
        _add_device(scrape, advert, device)
        of_device = partial(gauge, device=device.id)
        reserved = attempts.reservations.count[device.id]
        of_device("device_reserved_ratio", "The share of the device that tasks hold.", reserved)
        of_device("device_tasks_running", "Tasks that run on the device.", running[device.id])
        for state, is_idle in (("busy", False), ("idle", True)):
            count = processes[device.id, is_idle]
            of_device("device_workers", "Worker processes for kernels and functions.", count, state=state)
    for (model, state), count in Counter((one.model, one.state) for one in serving.reports()).items():
        gauge("inference_replicas", "Replicas on this node.", count, model=model, state=state)


def _add_device(scrape: Scrape, advert: Advert, device: Device) -> None:
    labels = {"node": advert.profile.name, "device": device.id}
    gauge, counter = partial(scrape.gauge, **labels), partial(scrape.counter, **labels)
    load, state = (
        advert.load.devices.get(device.id, DeviceLoad()),
        advert.states.get(device.id, DeviceState()),
    )
    about = {"type": device.type, "name": device.name, "vendor": device.vendor, "model": device.model}
    gauge("device_info", "The device's type and model.", 1, **about)
    gauge("device_load_ratio", "How busy the device says it is.", scaled(load.load_percent, 100))
    gauge("device_memory_bytes", "The device's memory.", device.memory_bytes or None)
    gauge("device_memory_used_bytes", "The device's memory in use.", load.memory_used_bytes)
    gauge("device_temperature_celsius", "The device's temperature.", load.temperature_c)
    if device.id in advert.states:
        gauge("device_resident_bytes", "Data that is kept in the device's memory.", state.resident_bytes)
        for direction, size_bytes in (("in", state.to_device_bytes), ("out", state.from_device_bytes)):
            counter(
                "device_transfer_bytes", "Copied to and from the device.", size_bytes, direction=direction
            )
    if device.is_board:
        counter("device_reprogrammings", "Images that were loaded on the board.", state.reprogrammings)
