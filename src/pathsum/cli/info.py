"""Print versions, devices, and the back end that each device gets."""

import argparse
import importlib.metadata
import importlib.util
import platform

import pathsum


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def _version(module: str) -> str:
    if importlib.util.find_spec(module) is None:
        return "not installed"
    try:
        return importlib.metadata.version(module)
    except importlib.metadata.PackageNotFoundError:  # ROCm's Triton has another name.
        return str(importlib.import_module(module).__version__)


def run(options: argparse.Namespace) -> None:
    import torch

    lines = {"pathsum": pathsum.__version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    lines |= {module: _version(module) for module in ("numba", "triton", "transformers", "av")}
    capability = torch.backends.cpu.get_cpu_capability()
    lines["cpu"] = f"{platform.machine()}, {capability}, {torch.get_num_threads()} threads: Numba kernels"
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        served = "Triton kernels" if importlib.util.find_spec("triton") else "no kernels, as Triton is not installed"
        lines[f"cuda:{index}"] = f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB: {served}"
    if torch.backends.mps.is_available():
        lines["mps"] = "Numba kernels, on a copy in the CPU's memory"
    for name, value in lines.items():
        print(f"{name:<13}{value}")
