"""What the sensors of a slow unit show that those of its peers do not."""

from collections import Counter
from statistics import median_low

from trainmark.analysis.fleet.measured import SENSORS, Measured

_LOW_SHARE = 0.97
_HOT_C, _HOTTER_BY_C = 70, 10


class Peers:
    """What is usual in a group."""

    def __init__(self, units: list[Measured]) -> None:
        readings = {n: [unit.sensors[n] for unit in units if n in unit.sensors] for n in SENSORS}
        self._usual = {name: median_low(values) for name, values in readings.items() if values}
        self._drivers = Counter(unit.driver for unit in units if unit.driver)
        throttled = Counter(reason for unit in units for reason in unit.throttling)
        # Healthy GPUs under load often sit at their power cap.
        self._common = {reason for reason, count in throttled.items() if 2 * count > len(units)}

    def causes(self, unit: Measured) -> dict[str, str]:
        """A phrase for each thing that differs in the way that slows a GPU."""
        found = {
            name: phrase
            for name, value in unit.sensors.items()
            if name in self._usual and (phrase := _unusual(name, value, self._usual[name]))
        }
        if reasons := [reason for reason in unit.throttling if reason not in self._common]:
            found["throttling"] = f"throttled by {', '.join(reasons)}"
        for driver, _ in self._drivers.most_common(1):
            if unit.driver not in (None, driver):
                found["driver"] = f"driver {unit.driver}, where others have {driver}"
        return found


def _unusual(sensor: str, value: float, usual: float) -> str | None:
    if sensor == "gpu_temperature_c":
        hot = value >= max(_HOT_C, usual + _HOTTER_BY_C)
        return f"heat of {value:.0f} °C, where others have {usual:.0f} °C" if hot else None
    what, form = {
        "gpu_clock_mhz": ("clock", "{:.0f} MHz"),
        "gpu_power_limit_w": ("power cap", "{:.0f} W"),
        "gpu_link_width": ("link width", "x{:.0f}"),
    }[sensor]
    if value >= _LOW_SHARE * usual:
        return None
    return f"{what} of {form.format(value)}, where others have {form.format(usual)}"
