"""Triton's interpreter, made quick enough for a whole suite."""

import dataclasses

import numpy as np
import torch
from triton.language import core
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpretedFunction, InterpreterBuilder, ReduceOps, ScanOps


def _set_up_once_a_launch():
    """It would set up the language again for every call of a helper."""
    ready, run, call = set(), GridExecutor.__call__, InterpretedFunction.__call__

    def launch(self, *arguments, **options):
        ready.clear()
        with np.errstate(all="ignore"):
            return run(self, *arguments, **options)

    def helper(self, *arguments, **options):
        if self.fn.__module__ in ready:
            return self.rewrite()(*arguments, **options)
        ready.add(self.fn.__module__)
        return call(self, *arguments, **options)

    GridExecutor.__call__, InterpretedFunction.__call__ = launch, helper


def _remember_types():
    known, find = {}, interpreter._get_np_dtype

    def numpy_type(kind):
        if (name := kind.scalar.name) not in known:
            known[name] = find(kind)
        return known[name]

    interpreter._get_np_dtype = numpy_type


def _remember_shapes():
    """Half of its time would go to working out the same few shapes, for every value."""
    blocks, tensors, make_block, make_tensor = {}, {}, core.block_type.__init__, core.tensor.__init__

    def block(self, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key not in blocks:
            make_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    core.block_type.__init__, core.tensor.__init__ = block, tensor


def _keep_comparisons_boolean():
    """It gives them their operands' type, and from Triton 3.9 refuses that as a mask."""
    apply = InterpreterBuilder.binary_op

    def binary_op(self, *arguments):
        result = apply(self, *arguments)
        if result.data.dtype == np.bool_:
            result.dtype = core.int1
        return result

    InterpreterBuilder.binary_op = binary_op


def _reduce(self, inputs):
    """`keys.higher`, and the exchanges of Triton's sort. Element by element they would take minutes."""
    if self.combine_fn.__name__ == "_xor_combine":
        return self.min_max(inputs[0], np.bitwise_xor.reduce)
    assert self.combine_fn.__name__ == "higher"
    return self.min_max(inputs[0], np.max)


def _scan(self, inputs):
    """By doubling, on whole slices."""
    arrays = [np.moveaxis(each.handle.data.copy(), self.axis, 0) for each in inputs]
    for step in 1 << np.arange((len(arrays[0]) - 1).bit_length()):
        later = np.arange(len(arrays[0]))
        sides = [[array[rows] for array in arrays] for rows in (np.maximum(later - step, 0), later)]
        tensors = [self.to_tensor(part, each.dtype) for side in sides for part, each in zip(side, inputs, strict=True)]
        combined = self.combine_fn.fn(*tensors)
        for array, part in zip(arrays, combined if isinstance(combined, tuple) else [combined], strict=True):
            array[step:] = part.handle.data[step:]
    pairs = zip(arrays, inputs, strict=True)
    return [self.to_tensor(np.moveaxis(array, 0, self.axis), each.dtype) for array, each in pairs]


def _mm_into_float32(left, right, out_dtype, *, out):
    """Beside the GPU's kernels goes a product that torch has only for GPUs."""
    return torch.mm(left.to(out_dtype), right.to(out_dtype), out=out)


def prepare():
    torch.library.impl("aten::mm.dtype_out", "cpu", _mm_into_float32)
    _set_up_once_a_launch()
    _remember_types()
    _remember_shapes()
    _keep_comparisons_boolean()
    ReduceOps.generic_reduce, ScanOps.generic_scan = _reduce, _scan
    # Outside debug mode it works out every sum's overflow, and then ignores it.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # A GPU's maximum passes over NaN; that of Triton 3.6's interpreter does not.
    InterpreterBuilder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    InterpreterBuilder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)
