"""Answers requests about the kernel library."""

from edgesched._errors import TaskError
from edgesched._protocol.kernels import Kernel
from edgesched._protocol.records import Service
from edgesched._protocol.views import KernelView, VariantView
from edgesched._protocol.wire import AddKernel, ListKernels, RemoveKernel
from edgesched._spec import limits
from edgesched._text import NAME_RULE, is_name, quoted, suggestion
from edgesched_agent.cluster.leader.leader import Leader
from edgesched_bitstreams import library
from edgesched_bitstreams.manifest import from_json
from edgesched_coordinator.data.replication import kernel_files
from edgesched_coordinator.tasks.permissions import require_operator


async def answer_about_kernels(
    leader: Leader, service: Service, request: AddKernel | RemoveKernel | ListKernels
) -> KernelView | list[KernelView] | str:
    added = {kernel.name: kernel for kernel in leader.node.records.registry.values(Kernel) if kernel.variants}
    if isinstance(request, ListKernels):
        await leader.gathered()
        views = {name: _shipped_view(leader, name) for name in library.kernel_names()}
        views |= {name: _added_view(leader, kernel) for name, kernel in added.items()}
        return [views[name] for name in sorted(views)]
    require_operator(service, "change the kernel library")
    if isinstance(request, RemoveKernel):
        if (name := request.name) not in added:
            if name in library.kernel_names():
                raise TaskError("invalid", f"the kernel {name} ships with edgesched, and cannot be removed")
            raise TaskError("not_found", f"no kernel {quoted(name)} was added{suggestion(name, added)}")
        await leader.publish(Kernel(name, "", ()))
        return name
    kernel = request.kernel
    if not (is_name(kernel.name) and kernel.variants):
        raise TaskError("invalid", f"a kernel needs a variant, and a name of {NAME_RULE}")
    if kernel.name not in added and len(added) >= limits.KERNELS:
        raise TaskError("too_large", f"the library has its limit of {limits.KERNELS} added kernels")
    from_json(kernel.manifest)
    async with leader.deployments.secured(list(kernel_files(kernel))):
        await leader.publish(kernel)
    return _added_view(leader, kernel)


def _shipped_view(leader: Leader, name: str) -> KernelView:
    manifest = library.load(name)[0]
    devices = [
        device.id
        for _, node in sorted(leader.scheduler.cluster.nodes.items())
        for device in node.profile.devices
        if node.up and name in node.profile.kernels and device.opencl and not device.is_board
    ]
    return KernelView(
        name=name,
        version=manifest.version,
        summary=manifest.summary,
        shipped=True,
        variants=[],
        devices=devices,
    )


def _added_view(leader: Leader, kernel: Kernel) -> KernelView:
    cluster, manifest = leader.scheduler.cluster, from_json(kernel.manifest)
    devices = [
        device for _, node in sorted(cluster.nodes.items()) if node.up for device in node.profile.devices
    ]
    variants = []
    for index, (variant, file) in enumerate(zip(kernel.variants, kernel_files(kernel), strict=True)):
        holders, copies = (
            leader.deployments.file_replication.holders(file),
            cluster.catalog.copies(variant.digest),
        )
        variants.append(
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
    return KernelView(
        name=kernel.name,
        version=manifest.version,
        summary=manifest.summary,
        shipped=False,
        variants=variants,
        devices=sorted(device for variant in variants for device in variant.devices),
    )
