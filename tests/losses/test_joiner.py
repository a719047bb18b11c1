"""The fused joiner against torch's joiner in float64 and the plain reference loss."""

import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import pathsum
from pathsum.losses.transducer import joiner_arcs
from tests.batches import layouts
from tests.lattices import VARIANTS, lattice_of
from tests.reference import transducer as reference
from tests.tracing import captured, compiled, launches_and_waits

ACTIVATIONS = {"tanh": torch.tanh, "relu": torch.relu, "sigmoid": torch.sigmoid, "none": torch.clone}


def problem(frames, labels, vocabulary, hidden, variant=None, dtype=torch.float32, device="cpu"):
    """The four inputs with NaN in the padding, and the transcripts."""
    batch = lattice_of(frames, labels, vocabulary, variant)
    size, columns = len(frames), batch.scores.shape[3]
    encoder, predictor = torch.randn(size, max(frames), hidden), torch.randn(size, max(labels) + 1, hidden)
    encoder[torch.arange(max(frames)) >= batch.frames[:, None]] = math.nan
    predictor[torch.arange(max(labels) + 1) > batch.labels[:, None]] = math.nan
    inputs = encoder, predictor, 2 * torch.randn(columns, hidden) / hidden**0.5, torch.randn(columns)
    return [each.to(device, dtype) for each in inputs], [each.to(device) for each in batch[1:4]]


def step(inputs, transcripts, function=pathsum.joint_rnnt_loss, weights=None, big_blanks=(), **options):
    leaves = [None if each is None else each.detach().requires_grad_() for each in inputs]
    options |= {"big_blank_durations": big_blanks} if big_blanks else {}
    losses = function(*leaves, *transcripts, blank=-1, reduction="none", **options)
    weights = torch.ones_like(losses) if weights is None else weights.to(losses)
    return [losses.detach(), *torch.autograd.grad(losses, [each for each in leaves if each is not None], weights)]


def expected(inputs, transcripts, weights=None, activation="tanh", **options):
    leaves = [each.cpu().double().nan_to_num(neginf=-math.inf).requires_grad_() for each in inputs if each is not None]
    logits = torch.nn.functional.linear(
        ACTIVATIONS[activation](leaves[0][:, :, None] + leaves[1][:, None]), *leaves[2:]
    )
    losses, gradient = [], np.zeros(logits.shape)
    for b, (target, frames, labels) in enumerate(zip(*(each.tolist() for each in transcripts), strict=True)):
        live = np.s_[b, :frames, : labels + 1]
        loss, gradient[live] = reference.loss_and_gradient(
            logits[live].detach().numpy(), target[:labels], -1, **options
        )
        losses.append(loss)
    scaled = torch.tensor(gradient) * (1 if weights is None else weights[:, None, None, None])
    return [torch.tensor(losses, dtype=torch.float64), *torch.autograd.grad(logits, leaves, scaled)]


def on_host(results):
    return [each.cpu().double() for each in results]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(joiner_arcs, "CHUNK_BYTES", {"cpu": (0, 0), "cuda": (0, 0)})
    monkeypatch.setattr(joiner_arcs, "MIN_ROWS", 11)


@pytest.mark.parametrize(
    ("activation", "variant", "options"),
    [
        ("tanh", "rnnt", {}),
        ("relu", "multiblank", {"fastemit_lambda": 0.2}),
        ("sigmoid", "tdt", {"delay_penalty": 0.1}),
        ("none", "rnnt", {"clamp": 0.1}),
    ],
)
def test_equals_the_unfused_loss(device, interpreted, small_chunks, activation, variant, options):
    options = options | VARIANTS[variant] | {"activation": activation, "weights": torch.tensor([1.0, -2, 0.5, 3])}
    sizes = ([3, 0, 1, 4], [2, 1, 0, 1], 7, 10) if interpreted else ([23, 0, 1, 17], [18, 1, 0, 20], 70, 130)
    for dtype, error in [(torch.float32, 2e-5), (torch.float64, 1e-11)][: 1 if interpreted else 2]:
        inputs, transcripts = problem(*sizes, VARIANTS[variant], dtype, device)
        inputs[3] = None if activation == "none" else inputs[3]
        found = step(inputs, transcripts, **options)
        assert_close(on_host(found), expected(inputs, transcripts, **options), rtol=error, atol=2 * error)
        assert not found[1][inputs[0].isnan()].any()
        assert not found[2][inputs[1].isnan()].any()


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("variant", "vocabulary", "options"),
    [
        ("rnnt", 7, {"activation": "tanh"}),
        ("multiblank", 129, {"activation": "sigmoid", "fastemit_lambda": 0.2, "delay_penalty": 0.1}),
        ("tdt", 255, {"activation": "relu", "fastemit_lambda": 0.2, "clamp": 0.1}),
    ],
)
def test_half_precision_is_exact_but_for_its_rounding(device, interpreted, request, half, variant, vocabulary, options):
    """The big blanks, and the durations, lie in two tiles of the GPU's product."""
    if interpreted and half == torch.bfloat16:
        pytest.skip("the interpreter's bfloat16 casts are wrong")
    if variant != "rnnt":
        request.getfixturevalue("small_chunks")
    options = options | VARIANTS[variant] | {"weights": torch.tensor([1.0, -2, 0.5, 3])}
    sizes = ([3, 0, 1, 4], [2, 1, 0, 1]) if interpreted else ([23, 0, 1, 17], [18, 1, 0, 20])
    inputs, transcripts = problem(*sizes, vocabulary, 10 if interpreted else 130, VARIANTS[variant], half, device)
    inputs[3] = None if variant == "multiblank" else inputs[3]
    found, true = on_host(step(inputs, transcripts, **options)), expected(inputs, transcripts, **options)
    assert_close(found[0], true[0], rtol=torch.finfo(half).eps / 2, atol=0)
    for ours, exact in zip(found[1:], true[1:], strict=True):
        assert (ours - exact).norm() < 2 * torch.finfo(half).eps * exact.norm()
    assert not found[1][inputs[0].isnan().cpu()].any()
    assert not found[2][inputs[1].isnan().cpu()].any()


@pytest.mark.parametrize("softmax", [True, False])
def test_half_precision_over_many_tiles_with_special_values(device, softmax):
    """Without an activation, sums of eighths are exact in float16. So the losses have float32's precision."""
    inputs, transcripts = problem([3, 2, 2], [2, 1, 1], 2200, 8, dtype=torch.float16, device=device)
    inputs[:2] = [(8 * each).round() / 8 for each in inputs[:2]]
    transcripts[0][:, :2] = torch.tensor([[300, 2100], [5, 0], [400, 0]])
    inputs[3][:260] = -math.inf
    true = expected(inputs, transcripts, activation="none", softmax=softmax)
    inputs[0][2, 1, 0] = math.inf
    found = on_host(step(inputs, transcripts, activation="none", fused_log_softmax=softmax))
    assert_close(found[0][:2], true[0][:2], rtol=1e-6, atol=1e-6)
    assert found[0][1] == math.inf
    assert found[0][2].isnan() or not softmax
    for ours, exact in zip(found[1:3], true[1:3], strict=True):
        assert (ours[:2] - exact[:2]).norm() < 2**-10 * exact[:2].norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_without_validation_the_whole_list_gives_the_same_result(device, small_chunks, dtype):
    inputs, transcripts = problem([6, 1], [1, 3], 5, 8, dtype=dtype, device=device)
    assert_close(step(inputs, transcripts, validate=False), step(inputs, transcripts))


def test_skipping_leaves_out_many_nodes_and_changes_less_than_rounding(native, monkeypatch):
    inputs, transcripts = problem([150, 90], [60, 40], 30, 64, device=native)
    counts, of = [], joiner_arcs._chunks
    monkeypatch.setattr(
        joiner_arcs, "_chunks", lambda nodes, *rest: counts.append(int((nodes.node_ids >= 0).sum())) or of(nodes, *rest)
    )
    skipping, whole = (step(inputs, transcripts, skip_negligible=skip) for skip in (True, False))
    assert counts[1] < 0.7 * counts[0] == 0.7 * (150 * 61 + 90 * 41)
    assert counts[1] < counts[3]
    assert all((a - b).norm() <= 1e-6 * b.norm() for a, b in zip(skipping, whole, strict=True))
    assert all(map(torch.equal, skipping, step(inputs, transcripts)))


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_half_gradients_are_no_further_from_float64_than_the_unfused_ones(native, half):
    def unfused(encoder, predictor, weight, bias, *rest, **options):
        hidden = (encoder.nan_to_num()[:, :, None] + predictor.nan_to_num()[:, None]).tanh()
        return pathsum.rnnt_loss(torch.nn.functional.linear(hidden, weight, bias), *rest, **options)

    inputs, transcripts = problem([30, 22, 25, 28], [12, 9, 11, 7], 200, 96, dtype=half, device=native)
    true, ours, theirs = expected(inputs, transcripts), step(inputs, transcripts), step(inputs, transcripts, unfused)
    assert [each.dtype for each in ours] == [torch.float32, *[half] * 4]
    for exact, our, their in zip(true[1:], on_host(ours)[1:], on_host(theirs)[1:], strict=True):
        assert (our - exact).norm() <= (their - exact).norm()


def test_with_ranges_it_is_the_pruned_loss(native, small_chunks):
    inputs, transcripts = problem([12, 7, 2], [9, 1, 6], 6, 8, device=native)
    ranges = pathsum.prune_ranges(torch.rand(3, 12, 10, 2, device=native), *transcripts[1:], 3)

    def apart(encoder, predictor, weight, bias, targets, *lengths, **options):
        hidden = torch.add(*pathsum.prune(encoder.nan_to_num(), predictor.nan_to_num(), ranges)).tanh()
        return pathsum.pruned_rnnt_loss(hidden @ weight.T + bias, targets, ranges, *lengths, **options)

    found = step(inputs, transcripts, ranges=ranges)
    assert found[0].isfinite().all()
    with pytest.raises(ValueError, match="utterance 2 has 6 labels in 2 frames, and needs 4"):
        step(inputs, transcripts, ranges=ranges[..., :3])
    assert_close(found, step(inputs, transcripts, apart, validate=False), rtol=1e-5, atol=1e-5)
    ranges[1, 3, 1] += 1
    with pytest.raises(ValueError, match=r"ranges\[1, 3\] is"):
        pathsum.nn.JointRNNTLoss(8, 6, -1, device=native)(*inputs[:2], *transcripts, ranges=ranges)


def test_with_ranges_in_half_precision(device, small_chunks):
    inputs, transcripts = problem([4, 3], [3, 0], 6, 8, dtype=torch.float16, device=device)
    ranges = pathsum.prune_ranges(torch.rand(2, 4, 4, 2, device=device), *transcripts[1:], 2)
    found, true = (
        step([each.to(dtype) for each in inputs], transcripts, ranges=ranges) for dtype in (torch.half, torch.double)
    )
    for ours, exact in zip(found, true, strict=True):
        assert (ours - exact).norm() < 2**-10 * exact.norm()


def test_gradcheck_with_dropout(native):
    inputs, transcripts = problem([3, 2], [2, 1], 4, 5, dtype=torch.float64, device=native)

    def loss(*leaves):
        torch.manual_seed(1)
        return pathsum.joint_rnnt_loss(*leaves, *transcripts, -1, dropout=0.4)

    assert torch.autograd.gradcheck(loss, [each.nan_to_num().requires_grad_() for each in inputs])


def test_dropout_keeps_its_share_of_each_node_and_follows_the_seed(device, interpreted):
    frames, hidden = (4, 256) if interpreted else (64, 1024)
    inputs = [torch.ones(1, frames, hidden), torch.zeros(1, 1, hidden), torch.ones(1, hidden), None]

    def dropped(seed, chance=0.25):
        torch.manual_seed(seed)
        options = {"activation": "none", "fused_log_softmax": False, "dropout": chance}
        loss, gradient, *_ = step([e if e is None else e.to(device) for e in inputs], [[[]], [frames], [0]], **options)
        assert (loss[0] * (chance - 1)).round() == gradient.count_nonzero()
        return -gradient[0].cpu()

    mask = dropped(0)
    assert_close(mask, (mask > 0) * (4 / 3))
    assert abs(mask.mean() - 1) < 2.5 / mask.numel() ** 0.5
    for other in (dropped(1), mask.roll(1, 0), mask.roll(1, 1)):
        assert abs((mask * other).mean() - 1) < 5 / mask.numel() ** 0.5
    assert interpreted or (torch.equal(mask, dropped(0)) and not dropped(0, 1.0).any())


def test_nan_and_no_path_stay_in_their_utterance(native):
    inputs, transcripts = problem([4, 4, 0], [2, 2, 1], 6, 8, device=native)
    sound = step(inputs, transcripts, zero_infinity=True)
    inputs[0][1, 2, 3] = math.nan
    losses, of_encoder, *_ = step(inputs, transcripts)
    assert_close(
        losses, torch.stack([sound[0][0], losses.new_tensor(math.nan), losses.new_tensor(math.inf)]), equal_nan=True
    )
    assert_close(of_encoder[::2], sound[1][::2])
    assert of_encoder[1].isnan().all()
    assert sound[0][2] == 0
    transcripts[0][0, 1] = 5
    with pytest.raises(ValueError, match=r"targets\[0, 1\] is 5, which is a blank"):
        step(inputs, transcripts)
    assert step(inputs, transcripts, validate=False)[0][0].isnan()


def test_strides_and_empty_input(native):
    inputs, transcripts = problem([5, 3], [2, 3], 6, 64, device=native)
    found = step(inputs, transcripts)
    for strided in zip(*map(layouts, inputs[:3]), strict=True):
        assert_close(step([*strided, inputs[3]], transcripts), found)
    loss = pathsum.joint_rnnt_loss(
        inputs[0][:0], inputs[1][:0], inputs[2].requires_grad_(), None, *(t[:0] for t in transcripts), -1
    )
    assert loss == 0
    assert not torch.autograd.grad(loss, inputs[2])[0].any()
    assert step([inputs[0][:, :0], *inputs[1:]], [transcripts[0], [0, 0], [0, 1]])[0].tolist() == [0, math.inf]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"predictor_out": torch.zeros(1, 2, 7)}, ValueError, r"predictor_out must be 1×\(U\+1\)×8"),
        ({"weight": torch.zeros(8, 5)}, ValueError, "weight must be V×8"),
        ({"bias": torch.zeros(4)}, ValueError, "bias must have 5 entries"),
        (
            {"weight": torch.zeros(5, 8).half()},
            TypeError,
            "encoder_out is torch.float32 on cpu, but weight is torch.float16",
        ),
        ({"activation": "gelu"}, ValueError, "activation must be"),
        ({"dropout": 1.5}, ValueError, "dropout is 1.5"),
        ({"durations": [1], "big_blank_durations": [2]}, ValueError, "at most one of"),
        ({"target_lengths": [2]}, ValueError, r"target_lengths\[0\] is 2"),
    ],
)
def test_bad_arguments(changes, error, message):
    good = {"encoder_out": torch.zeros(1, 3, 8), "predictor_out": torch.zeros(1, 2, 8), "weight": torch.zeros(5, 8)}
    with pytest.raises(error, match=message):
        pathsum.joint_rnnt_loss(
            **good | {"bias": None, "blank": 0, "targets": [[1]], "logit_lengths": [3], "target_lengths": [1]} | changes
        )


def test_the_module_under_autocast_and_in_evaluation(native):
    inputs, transcripts = problem([6, 4], [2, 3], 6, 16, VARIANTS["tdt"], device=native)
    module = pathsum.nn.JointRNNTLoss(16, 6, -1, activation="relu", dropout=0.5, device=native, **VARIANTS["tdt"])
    logits = module.eval().logits(inputs[0][:, :, None], inputs[1][:, None])
    plain = pathsum.tdt_loss(logits, *transcripts, **VARIANTS["tdt"])
    assert_close(module(*inputs[:2], *transcripts), plain)
    with torch.autocast(native.type, torch.bfloat16):
        loss = module(inputs[0].bfloat16(), inputs[1], *transcripts)
        loss.backward()
    assert 0 < abs(loss - plain) < 0.01 * plain
    assert module.linear.weight.grad.dtype == torch.float32
    assert module.train()(*inputs[:2], *transcripts) != module(*inputs[:2], *transcripts)
    with pytest.raises(TypeError, match="inplace"):
        pathsum.nn.JointRNNTLoss(4, 4, 0, inplace=True)


def test_compiles_as_one_graph(native):
    fast = compiled(pathsum.joint_rnnt_loss, native)
    for frames, labels in [([9, 5], [3, 2]), ([12, 7, 8], [20, 2, 0])]:
        inputs, transcripts = problem(frames, labels, 7, 16, device=native)
        assert_close(step(inputs, transcripts, fast), step(inputs, transcripts))


def test_dropout_compiles_and_draws_a_new_mask_each_time(native):
    inputs, transcripts = problem([9, 5], [3, 2], 7, 16, device=native)
    fast = torch.compile(pathsum.joint_rnnt_loss, fullgraph=True, backend="aot_eager")
    assert not torch.equal(*(step(inputs, transcripts, fast, dropout=0.3)[0] for _ in range(2)))


@pytest.mark.parametrize(("dtype", "product"), [(torch.float16, "scores_kernel"), (torch.float32, "logprobs_kernel")])
def test_the_host_waits_only_with_a_product_queued(gpu, small_chunks, dtype, product):
    inputs, transcripts = problem([9, 5], [3, 2], 12, 64, dtype=dtype, device=gpu)
    step(inputs, transcripts)
    with launches_and_waits() as steps:
        step(inputs, transcripts)
    forward, backward = steps[: steps.index("spans_kernel")], steps[steps.index("spans_kernel") :]
    assert product in forward[: forward.index("wait")]
    assert forward[-2:] == ["occupancy_kernel", "wait"]
    assert backward.count("wait") == 1
    assert "sums_kernel" in backward[: backward.index("wait")]
    with launches_and_waits() as steps:
        step(inputs, transcripts, validate=False)
    assert "wait" not in steps


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_graph_capture(gpu, dtype):
    inputs, transcripts = problem([40, 30], [9, 4], 12, 64, dtype=dtype, device=gpu)
    replay, other = (
        captured(lambda: step(inputs, transcripts)),
        problem([17, 40], [2, 9], 12, 64, dtype=dtype, device=gpu),
    )
    for held, new in zip([*inputs, *transcripts], [*other[0], *other[1]], strict=True):
        held.copy_(new)
    assert_close(replay(), step(*other), rtol=1e-5, atol=1e-5)


def test_logits_of_315_gigabytes_need_under_4(gpu):
    inputs = [
        torch.randn(shape, device=gpu, dtype=torch.half) / 8 for shape in [(64, 1000, 640), (64, 301, 640), (8192, 640)]
    ]
    transcripts = [torch.randint(8191, (64, 300), device=gpu), [1000] * 64, [300] * 64]
    torch.cuda.reset_peak_memory_stats()
    before, found = torch.cuda.memory_allocated(), step([*inputs, None], transcripts)
    assert torch.cuda.max_memory_allocated() - before < 4e9
    leaf = inputs[0][-1:].float().requires_grad_()
    logits = (leaf[:, :, None] + inputs[1][-1:, None]).tanh() @ inputs[2].float().T
    loss = pathsum.rnnt_loss(logits, transcripts[0][-1:], [1000], [300], inplace=True)
    (gradient,) = torch.autograd.grad(loss, leaf)
    assert_close(found[0][-1], loss, rtol=1e-5, atol=0)
    assert (found[1][-1:] - gradient).norm() < 3e-3 * gradient.norm()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.predictor = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
        self.joiner = pathsum.nn.JointRNNTLoss(8, 6, -1)

    def forward(self, sounds, labels, *transcripts):
        return self.joiner(self.encoder(sounds), self.predictor(labels), *transcripts)


def gradients_of(wrap, rows):
    torch.manual_seed(0)
    model, (inputs, transcripts) = Model(), problem([6, 4, 5, 2], [2, 3, 0, 1], 6, 8)
    wrapped = wrap(model)
    wrapped(*(each.nan_to_num()[rows] for each in (*inputs[:2], *transcripts))).backward()
    return [parameter.grad for parameter in model.parameters()]


def work(rank, folder):
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    found = gradients_of(torch.nn.parallel.DistributedDataParallel, slice(2 * rank, 2 * rank + 2))
    torch.save(found, folder / str(rank))
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_processes_get_the_gradients_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    alone = gradients_of(lambda model: model, slice(None))
    torch.multiprocessing.spawn(work, (tmp_path,), nprocs=2)
    assert_close([torch.load(tmp_path / rank) for rank in "01"], [alone] * 2)
