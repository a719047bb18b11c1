"""Checking the durations of TDT and of big blanks, for the losses and the search."""

from collections.abc import Sequence

from torch import Tensor

from pathsum._core import checks

MAX_DURATION = 64
MAX_DURATIONS = 16


def _as_durations(name: str, values: Sequence[int] | Tensor, least: int) -> tuple[int, ...]:
    if not hasattr(values, "__iter__"):
        raise TypeError(f"{name} must be a list of whole numbers, not {values!r}")
    durations = tuple(checks.int_in_range(f"{name}[{i}]", value, least, MAX_DURATION) for i, value in enumerate(values))
    for i, duration in enumerate(durations):
        if duration in durations[:i]:
            raise ValueError(f"{name} holds {duration} twice")
    if len(durations) > MAX_DURATIONS:
        raise ValueError(f"{name} has {len(durations)} entries, but may have at most {MAX_DURATIONS}")
    return durations


def as_big_blanks(durations: Sequence[int]) -> tuple[int, ...]:
    return _as_durations("big_blank_durations", durations, 2)


def as_tdt_durations(durations: Sequence[int]) -> tuple[int, ...]:
    if not any(found := _as_durations("durations", durations, 0)):
        raise ValueError(f"durations is {list(found)}, but one must be above 0, or no path could end")
    return found
