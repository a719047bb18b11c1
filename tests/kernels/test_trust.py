"""What a long run relies on, for every public function: equal bits, streams, threads, forks, and no growth."""

import dataclasses
import gc
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pathsum
from pathsum.warmup import warm_up
from pathsum.warmup.sample_inputs import SAMPLE_CALLS, Inputs

CPU = torch.device("cpu")
WITHOUT_KERNELS = {"patch", "patch_pipeline", "unpatch", "merge_tokens", "prune", "prune_ranges"}
every_function = pytest.mark.parametrize("function", SAMPLE_CALLS)


@pytest.fixture(autouse=True)
def _as_users_run():
    """Deterministic mode would hide a sum of torch's whose order varies."""
    torch.use_deterministic_algorithms(False)


def bits(results):
    return [result.cpu().numpy().tobytes() for result in results]


def test_every_function_with_kernels_has_a_sample_call():
    functions = {name for name in pathsum.__all__ if name.islower() and callable(getattr(pathsum, name))}
    assert functions - set(SAMPLE_CALLS) == WITHOUT_KERNELS


@every_function
def test_a_hundred_repeats_give_the_same_bits(gpu, function):
    call = SAMPLE_CALLS[function](Inputs(gpu, batch=5, frames=330, labels=150, vocabulary=203))
    first = call()
    for _ in range(100):
        assert all(map(torch.equal, call(), first))


@pytest.mark.parametrize(
    ("function", "batch", "frames", "labels", "vocabulary"),
    [("topk", 4, 512, 1, 32_000), ("ctc_loss", 3, 3000, 1400, 40), ("forced_align", 2, 5000, 2100, 32)],
)
def test_so_do_the_kernels_of_large_input(gpu, function, batch, frames, labels, vocabulary):
    call = SAMPLE_CALLS[function](Inputs(gpu, torch.float32, batch, frames, labels, vocabulary))
    first = call()
    for _ in range(100):
        assert all(map(torch.equal, call(), first))


@every_function
def test_work_goes_to_the_current_stream(gpu, function):
    """A kernel on the default stream would queue behind the sleep, and be too late for its readers."""
    expected = bits(SAMPLE_CALLS[function](Inputs(gpu))())
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.manual_seed(1)
        SAMPLE_CALLS[function](Inputs(gpu))()  # Memory is reserved now, and holds other results.
        torch.manual_seed(0)
        call = SAMPLE_CALLS[function](Inputs(gpu))
        with torch.cuda.stream(torch.cuda.default_stream()):
            torch.cuda._sleep(500_000_000)
        assert bits(call()) == expected
    torch.cuda.synchronize()


def compiled_kernels():
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("pathsum.kernels.")]
    kinds = {"Kernel": "compiled", "CPUDispatcher": "overloads"}
    return {
        (name, key)
        for module in modules
        for name, value in vars(module).items()
        if type(value).__name__ in kinds
        for key in getattr(value, kinds[type(value).__name__])
    }


@every_function
def test_after_a_warmup_changing_shapes_compile_nothing_and_keep_no_memory(native, function):
    largest, sizes = Inputs(native, batch=1, labels=70), random.Random(0)
    warm_up(function, largest)
    gc.collect()
    before = compiled_kernels(), torch.cuda.memory_allocated()
    for _ in range(2000 if native.type == "cuda" else 10):
        labels = sizes.randint(1, largest.labels)
        shape = {"batch": sizes.randint(1, 6), "labels": labels, "frames": 2 * labels + sizes.randint(0, 40)}
        SAMPLE_CALLS[function](dataclasses.replace(largest, **shape))()
    gc.collect()
    assert before[0]
    assert (compiled_kernels() - before[0], torch.cuda.memory_allocated()) == (set(), before[1])


@pytest.fixture
def calls(monkeypatch):
    """On the CPU, with even small work shared among threads."""
    monkeypatch.setattr("pathsum.kernels.common.cpu.launch.WORK_PER_THREAD", 1)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield [make_call(Inputs(CPU, batch=3)) for make_call in SAMPLE_CALLS.values()]
    torch.set_num_threads(threads)


def test_threads_may_call_at_once(calls):
    expected = [bits(call()) for call in calls for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda call: bits(call()), [call for call in calls for _ in range(8)])) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_forked_loader_workers_may_call_after_their_parent_did(calls):
    """Without gradients: autograd refuses a fork once it has started a device's threads."""
    calls = [torch.no_grad()(lambda call=call: call()) for call in calls]
    expected = [call() for call in calls]
    loader = torch.utils.data.DataLoader(
        range(len(calls)), None, num_workers=2, timeout=120, multiprocessing_context="fork",
        collate_fn=lambda index: calls[index](),
    )  # fmt: skip
    torch.testing.assert_close([list(found) for found in loader], [list(each) for each in expected])
