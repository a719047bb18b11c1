"""A word of the host's memory that a kernel sets, to tell of a bad value. It costs far less host time than a copy."""

import threading

import torch

_of_thread = threading.local()


class Alarm:
    """Queue the kernel that may set `word`, call `mark`, queue the rest, and then ask `has_rung`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._passed = torch.Event(device) if device.type == "cuda" else None
        with torch.inference_mode(False):  # It outlives the call.
            self.word = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=self._passed is not None)
        self._value = self.word.numpy().data

    @staticmethod
    def of(device: torch.device) -> "Alarm":
        """The calling thread's own. One that an interrupted call left set only causes a needless check."""
        alarms: dict[torch.device, Alarm] = vars(_of_thread).setdefault("alarms", {})
        return alarms.get(device) or alarms.setdefault(device, Alarm(device))

    def mark(self) -> None:
        if self._passed is None:
            return
        if self._device.index == torch.cuda.current_device():
            self._passed.record()  # Naming the stream costs several times as much.
        else:
            self._passed.record(torch.cuda.current_stream(self._device))

    def has_rung(self) -> bool:
        """Wait for the work before the mark, and reset the word."""
        if self._passed is not None:
            self._passed.synchronize()
        rung, self._value[0] = self._value[0], 0
        return rung != 0
