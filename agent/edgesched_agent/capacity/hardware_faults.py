"""Faults that the kernel shows as files: a card that is gone, and heat that is about to stop the hardware."""

from edgesched_agent.capacity import sysfs

_MARGIN_C = 5.0  # at the limit itself, the hardware shuts down
_LOWEST_LIMIT_C = 70.0  # some firmware gives a placeholder


def heat_fault(temperature_c: float | None, limit_c: float | None) -> str | None:
    if temperature_c and limit_c and _LOWEST_LIMIT_C <= limit_c <= temperature_c + _MARGIN_C:
        return f"is at {temperature_c:.0f} C, and its critical temperature is {limit_c:.0f} C"
    return None


def host_heat_fault() -> str | None:
    """Not by `coretemp`'s limit: that is where a processor slows down, and many run there by design."""
    for trip in sysfs.SYSFS.glob("class/thermal/thermal_zone*/trip_point_*_type"):
        is_cpus = sysfs.text_of(trip.with_name("type")).lower().startswith(sysfs.CPU_SENSORS)
        if is_cpus and sysfs.text_of(trip) == "critical":
            limit = trip.with_name(trip.name.replace("type", "temp"))
            if fault := heat_fault(sysfs.hottest_c([trip.with_name("temp")]), sysfs.hottest_c([limit])):
                return f"the host {fault}"
    return None


class Card:
    """Only what was once there can be missed: a sandbox may show no PCI devices at all."""

    def __init__(self, pci_address: str) -> None:
        self._folder = sysfs.card_folder(pci_address)
        self._was_listed = self._had_driver = False

    def fault(self) -> str | None:
        is_listed, has_driver = self._folder.exists(), (self._folder / "driver").exists()
        self._was_listed |= is_listed
        self._had_driver |= has_driver
        if self._was_listed and not is_listed:
            return "has vanished from the PCI bus"
        if self._had_driver and not has_driver:
            return "has lost its driver"
        for thermometer in self._folder.glob("hwmon/*/temp1_input"):
            limits = [thermometer.with_name(name) for name in ("temp1_crit", "temp1_emergency")]
            if fault := heat_fault(sysfs.hottest_c([thermometer]), sysfs.hottest_c(limits)):
                return fault
        return None
