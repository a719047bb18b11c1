"""Compile, without a card, each kernel that some calls would launch. Run with a target's name."""

import importlib
import pkgutil
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import pathsum
from pathsum.kernels import gpu
from pathsum.kernels.gpu.launch import Kernel

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
TYPES = {
    torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64",
    torch.int32: "i32", torch.int64: "i64",
}  # fmt: skip


def compile_launch(kernel, target, warps, arguments):
    signature, constants = {}, {}
    for parameter, value in zip(kernel.jit.params, arguments, strict=True):
        if parameter.is_constexpr:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name] = "*" + TYPES[value.dtype]
        else:
            signature[parameter.name] = parameter.annotation_type
    source = ASTSource(kernel.jit, signature, constants)
    return triton.compile(source, target, {"num_warps": warps, "num_stages": 1})


def calls():
    for dtype, vocabulary, labels, from_logits in [
        (torch.float32, 32, 200, True),
        (torch.bfloat16, 5001, 1500, True),
        (torch.float64, 500, 20, False),
    ]:
        scores = torch.zeros(1, 16, vocabulary, dtype=dtype, requires_grad=True)
        call = (scores, torch.ones(1, labels, dtype=torch.long), [16], [labels])
        pathsum.ctc_loss(*call, from_logits=from_logits, batch_first=True, validate=False).backward()
        pathsum.forced_align(*call, validate=False)


def main(name):
    modules = [importlib.import_module(found.name) for found in pkgutil.iter_modules(gpu.__path__, gpu.__name__ + ".")]
    waiting = {value for module in modules for value in vars(module).values() if isinstance(value, Kernel)}

    def launch(kernel, programs, warps, *arguments):
        assert compile_launch(kernel, TARGETS[name], warps, arguments).kernel
        waiting.discard(kernel)

    Kernel.__call__, pathsum.kernels.backend = launch, lambda device: "gpu"
    calls()
    assert not waiting, f"no call launches {[kernel.jit.__name__ for kernel in waiting]}"


if __name__ == "__main__":
    main(sys.argv[1])
