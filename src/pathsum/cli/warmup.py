"""Compile the kernels now, so that later processes find them on disk."""

import argparse
import time

from pathsum.cli import common

_TYPES = ["float16", "bfloat16", "float32", "float64"]
_MAX_VOCABULARY = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("functions", metavar="FUNCTION", nargs="*", help="ctc_loss, wfst.Decoder, ... (default: all)")
    common.add_device(parser)
    parser.add_argument(
        "--dtype", choices=_TYPES, action="append", help="the scores' type; repeatable (default: float32)"
    )
    parser.add_argument(
        "--vocabulary", metavar="V", type=int, default=32, help="the number of tokens, for a GPU (default: 32)"
    )
    parser.add_argument(
        "--labels", metavar="L", type=int, default=200, help="the longest target, for a GPU (default: 200)"
    )


def run(options: argparse.Namespace) -> None:
    import torch

    from pathsum._core import checks
    from pathsum.warmup import warm_up
    from pathsum.warmup.sample_inputs import MIN_VOCABULARY, SAMPLE_CALLS, Inputs

    for function in options.functions:
        if function not in SAMPLE_CALLS:
            raise ValueError(f"there is no function {function!r} to warm up: choose from {', '.join(SAMPLE_CALLS)}")
    vocabulary = checks.int_in_range("--vocabulary", options.vocabulary, MIN_VOCABULARY, _MAX_VOCABULARY)
    labels, device = checks.int_in_range("--labels", options.labels, 1), checks.choose_device(options.device)
    if device.type != "cuda":
        vocabulary = Inputs.vocabulary
    for function in options.functions or SAMPLE_CALLS:
        for dtype in options.dtype or ["float32"]:
            start = time.perf_counter()
            warm_up(function, Inputs(device, getattr(torch, dtype), batch=1, labels=labels, vocabulary=vocabulary))
            print(f"{function:<22}{device!s:<8}{dtype:<10}{time.perf_counter() - start:5.1f} s", flush=True)
