"""Where kernels are stored and can run, as `kernel list` shows it."""

from edgesched._protocol.kernels import Kernel
from edgesched._protocol.views import VariantView
from edgesched_coordinator.data.replication import kernel_files
from edgesched_coordinator.state.cluster_state import ClusterState


def devices_with(cluster: ClusterState, shipped_kernel: str) -> list[str]:
    return [
        device.id
        for _, node in sorted(cluster.nodes.items())
        for device in node.profile.devices
        if node.up and shipped_kernel in node.profile.kernels and device.opencl and not device.is_board
    ]


def variant_views(cluster: ClusterState, kernel: Kernel) -> list[VariantView]:
    devices = [one for _, node in sorted(cluster.nodes.items()) if node.up for one in node.profile.devices]
    views = []
    for index, (variant, file) in enumerate(zip(kernel.variants, kernel_files(kernel), strict=True)):
        holders, copies = cluster.catalog.holders(file.ref), cluster.catalog.copies(variant.digest)
        views.append(
            VariantView(
                device_type=variant.device_type,
                boards=list(variant.boards),
                binary=variant.binary,
                size_bytes=variant.size_bytes,
                sha256=variant.digest,
                nodes=holders,
                cached_on=sorted(copies.difference(holders)),
                devices=[device.id for device in devices if copies and kernel.variant_for(device) == index],
            )
        )
    return views
