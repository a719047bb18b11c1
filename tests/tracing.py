"""Watching what a call asks of torch and of the GPU."""

import contextlib
import shutil
import warnings

import pytest
import torch
from torch._inductor import config

from pathsum._core.alarm import Alarm


def compiled(function, device, builds=True):
    """On the CPU, Inductor is slow and needs a C++ compiler. Without one, or `builds`, both passes are only traced."""
    torch.compiler.reset()
    config.cpp.vec_isa_ok = False  # Probing the CPU for vector code takes longer than all the compiling.
    can_build = device.type == "cuda" or (shutil.which("g++") and builds)
    return torch.compile(function, fullgraph=True, backend="inductor" if can_build else "aot_eager")


def check_operator(operator, inputs, constants, batch, config):
    """Put both passes of a loss through `opcheck`."""
    keywords, leaves = operator.keywords(config), [each.detach().requires_grad_() for each in inputs]
    loss, *state = operator.forward_op(inputs, constants, list(batch), **keywords)
    for op, arguments in [
        (operator.forward_op, (leaves, constants, list(batch))),
        (operator.backward_op, (inputs, constants, state, torch.ones_like(loss))),
    ]:
        assert set(torch.library.opcheck(op, arguments, keywords).values()) == {"SUCCESS"}


@contextlib.contextmanager
def host_syncs():
    """Collects a warning for each time that the host waits for the GPU."""
    syncs = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield syncs
        finally:
            torch.cuda.set_sync_debug_mode("default")
    syncs += [warning for warning in caught if "called a synchronizing" in str(warning.message)]


@contextlib.contextmanager
def launches_and_waits():
    """Collects each kernel's name as it is queued, and "wait" for an event. Any other wait for the GPU is an error."""
    from pathsum.kernels.common.gpu.launch import Kernel

    steps, launch = [], Kernel.__call__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Kernel, "__call__", lambda self, *call: steps.append(self.jit.__name__) or launch(self, *call))
        for owner, name in (torch.cuda.Event, "synchronize"), (Alarm, "has_rung"):
            wait = getattr(owner, name)
            patch.setattr(owner, name, lambda self, wait=wait: steps.append("wait") or wait(self))
        with host_syncs() as syncs:
            yield steps
    assert not syncs


def captured(step):
    """Record `step` as a CUDA graph. The function returned replays it and gives its results."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()

    def replay():
        graph.replay()
        return results

    return replay
