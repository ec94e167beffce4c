"""How a task ended, with its outputs cut short."""

import msgspec
from rich.text import Text

from edgesched._errors import TaskError
from edgesched._spec import dtypes, values
from edgesched._spec.task import Output, Report
from edgesched._text import size_text
from edgesched_agent.cli.terminal import plain, state_text
from edgesched_agent.config.quantities import ms_text

_NUMBERS_SHOWN = 8
_CHARACTERS_SHOWN = 200


def report_lines(report: Report) -> list[Text]:
    headline = plain(f"Task {report.id} ") + state_text(report.state)
    if report.node:
        is_command = report.exit_code is not None  # it may have had several devices, and a report names one
        device = f" ({report.device})" if report.device and not is_command else ""
        headline += plain(f" on {report.node}{device}")
    if report.version is not None:
        headline += Text(f" with version {report.version}")
    if report.attempts > 1:
        headline += Text(f" after {report.attempts} attempts")
    lines = [headline]
    if report.timings_ms:
        timings = msgspec.structs.asdict(report.timings_ms)
        lines.append(Text(", ".join(f"{name} {ms_text(ms)}" for name, ms in timings.items()), "dim"))
    for index, output in enumerate(report.outputs):
        dtype, shape = output.tensor or dtypes.without_struct(output.dtype, output.shape)
        kind = dtype + ("" if dtype == "json" else str(list(shape)))
        label = f"output {index}" + ("" if output.name is None else f" ({output.name})")
        lines.append(Text.assemble(plain(f"{label}: ", "bold"), plain(f"{kind} = {_content(output)}")))
    return lines


def _content(output: Output) -> str:
    if output.data is None:
        if output.kept:
            return f"kept as {output.ref}"
        size = size_text(dtypes.size_bytes(output.dtype, output.shape))
        return f"{size}, for `edgesched data get {output.ref} FILE`"
    if output.dtype == "json" and values.is_extended(output.data):
        try:
            text = repr(values.decode(output.data, listed=True))
        except ValueError:  # an integer with too many digits, or an array with too many rows
            return "too long to show"
        return text[:_CHARACTERS_SHOWN] + " ..." * (len(text) > _CHARACTERS_SHOWN)
    if output.dtype not in dtypes.NUMERIC:
        start = output.data[:_CHARACTERS_SHOWN]
        text = start.decode(errors="ignore") if output.dtype == "json" else repr(start)
        return text + " ..." * (len(output.data) > len(start))
    start = output.data[: _NUMBERS_SHOWN * dtypes.ITEM_BYTES[output.dtype]]
    numbers = [_number(number, output.dtype) for number in dtypes.unpack(output.dtype, start)]
    if output.dtype.startswith("complex"):
        numbers = [
            f"({real}, {imaginary})" for real, imaginary in zip(numbers[::2], numbers[1::2], strict=True)
        ]
    return f"[{', '.join(numbers)}{', ...' * (len(output.data) > len(start))}]"


def _number(number: object, dtype: str) -> str:
    if not isinstance(number, float):
        return str(number)
    # The fewest digits that give the same number back.
    texts = (f"{number:.{digits}g}" for digits in range(7, 18))
    return next(text for text in texts if _reads_as(text, number, dtype))


def _reads_as(text: str, number: float, dtype: str) -> bool:
    try:
        return dtypes.pack(dtype, [float(text)], "") == dtypes.pack(dtype, [number], "")
    except TaskError:  # rounded past the largest
        return False
