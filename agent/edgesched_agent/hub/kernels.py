"""Answers requests about the kernel library."""

from edgesched import _limits
from edgesched._errors import TaskError
from edgesched._library import Kernel
from edgesched._records import Service
from edgesched._text import NAME_RULE, is_name, quoted, suggestion
from edgesched._views import KernelView, VariantView
from edgesched._wire import AddKernel, ListKernels, RemoveKernel
from edgesched_agent.hub.hub import Hub
from edgesched_bitstreams import library
from edgesched_bitstreams.manifest import from_json
from edgesched_coordinator.custody import kernel_files
from edgesched_coordinator.rights import require_operator


async def answer_about_kernels(
    hub: Hub, service: Service, request: AddKernel | RemoveKernel | ListKernels
) -> KernelView | list[KernelView] | str:
    added = {kernel.name: kernel for kernel in hub.node.records.registry.values(Kernel) if kernel.variants}
    if isinstance(request, ListKernels):
        await hub.gathered()
        views = {name: _shipped_view(hub, name) for name in library.kernel_names()}
        views |= {name: _added_view(hub, kernel) for name, kernel in added.items()}
        return [views[name] for name in sorted(views)]
    require_operator(service, "change the kernel library")
    if isinstance(request, RemoveKernel):
        if (name := request.name) not in added:
            if name in library.kernel_names():
                raise TaskError("invalid", f"the kernel {name} ships with edgesched, and cannot be removed")
            raise TaskError("not_found", f"no kernel {quoted(name)} was added{suggestion(name, added)}")
        await hub.publish(Kernel(name, "", ()))
        return name
    kernel = request.kernel
    if not (is_name(kernel.name) and kernel.variants):
        raise TaskError("invalid", f"a kernel needs a variant, and a name of {NAME_RULE}")
    if kernel.name not in added and len(added) >= _limits.KERNELS:
        raise TaskError("too_large", f"the library has its limit of {_limits.KERNELS} added kernels")
    from_json(kernel.manifest)
    async with hub.deployments.secured(list(kernel_files(kernel))):
        await hub.publish(kernel)
    return _added_view(hub, kernel)


def _shipped_view(hub: Hub, name: str) -> KernelView:
    manifest = library.load(name)[0]
    devices = [
        device.id
        for _, node in sorted(hub.scheduler.facts.nodes.items())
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


def _added_view(hub: Hub, kernel: Kernel) -> KernelView:
    facts, manifest = hub.scheduler.facts, from_json(kernel.manifest)
    devices = [
        device for _, node in sorted(facts.nodes.items()) if node.up for device in node.profile.devices
    ]
    variants = []
    for index, (variant, file) in enumerate(zip(kernel.variants, kernel_files(kernel), strict=True)):
        holders, copies = hub.deployments.custody.holders(file), facts.catalog.copies(variant.digest)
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
