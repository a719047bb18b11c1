"""Triton's interpreter, made quick enough for a whole suite."""

import dataclasses

import numpy as np
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, ReduceOps, ScanOps


def _set_up_once_a_launch():
    """It would set up the language again for every call of a helper."""
    ready, run, call = set(), InterpretedFunction.run, InterpretedFunction.__call__

    def launch(self, *arguments, **options):
        ready.clear()
        with np.errstate(all="ignore"):
            return run(self, *arguments, **options)

    def helper(self, *arguments, **options):
        if self.fn.__module__ in ready:
            return self.rewrite()(*arguments, **options)
        ready.add(self.fn.__module__)
        return call(self, *arguments, **options)

    InterpretedFunction.run, InterpretedFunction.__call__ = launch, helper


def _remember_types():
    known, find = {}, interpreter._get_np_dtype

    def numpy_type(kind):
        if (name := kind.scalar.name) not in known:
            known[name] = find(kind)
        return known[name]

    interpreter._get_np_dtype = numpy_type


def _reduce(self, inputs):
    """Only `keys.higher` is a reduction of our own. Element by element it would take minutes."""
    assert self.combine_fn.__name__ == "higher"
    return self.min_max(inputs[0], np.max)


def _scan(self, inputs):
    """The only scan of our own is a running maximum."""
    assert self.combine_fn.__name__ == "_larger"
    return [self.to_tensor(np.maximum.accumulate(inputs[0].handle.data, self.axis), inputs[0].dtype)]


def prepare():
    _set_up_once_a_launch()
    _remember_types()
    ReduceOps.generic_reduce, ScanOps.generic_scan = _reduce, _scan
    # Outside debug mode it works out every sum's overflow, and then ignores it.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # A card's maximum passes over NaN; that of Triton 3.6's interpreter does not.
    InterpreterBuilder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    InterpreterBuilder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)
