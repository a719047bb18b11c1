"""A patched model against the same model unpatched."""

import copy
import functools
import importlib.util
import inspect
import pickle
import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import pathsum
from tests import models
from tests.reference import transducer as reference
from tests.trainable import CTC_FAMILIES, TRANSDUCERS, batch_for, tiny_model, transformers

EXAMPLES = Path(__file__).parents[2] / "examples"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KINDS = ["wav2vec2", *TRANSDUCERS]


def reference_rnnt_loss(logits, targets, logit_lengths, target_lengths, blank, reduction):
    losses = []
    for own, target, frames, labels in zip(logits, targets, logit_lengths, target_lengths, strict=True):
        live = own[:frames, : labels + 1]
        loss, gradient = reference.loss_and_gradient(live.detach().double().numpy(), target[:labels].tolist(), blank)
        losses.append(float(loss) + ((live - live.detach()) * torch.tensor(gradient).float()).sum())
    return torch.stack(losses)


@pytest.fixture(autouse=True)
def _unpatched_rnnt_and_exact_convolutions(monkeypatch):
    """transformers' RNN-T loss is torchaudio's. Where that is missing, the float64 reference stands in."""
    if not importlib.util.find_spec("torchaudio"):
        module = importlib.import_module("transformers.loss.loss_rnnt")
        stand_in = {"torchaudio": SimpleNamespace(functional=SimpleNamespace(rnnt_loss=reference_rnnt_loss))}
        loss = inspect.unwrap(module.rnnt_loss)

        def with_stand_in(**arguments):
            with mock.patch.dict(sys.modules, stand_in):
                return loss(**arguments)

        monkeypatch.setattr(module, "rnnt_loss", with_stand_in)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def step(model, batch, call=None, **options):
    model.zero_grad()
    loss = (model if call is None else call)(**batch, **options).loss
    loss.sum().backward()
    return loss.detach(), {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}


def assert_same_step(found, expected, tolerance=1e-4):
    assert_close(found[0], expected[0], rtol=tolerance, atol=0)
    assert found[1].keys() == expected[1].keys()
    ours, theirs = (torch.cat([each.flatten() for each in side[1].values()]).double() for side in (found, expected))
    assert (ours - theirs).norm() < tolerance * theirs.norm()


def check(model, batch=None, **options):
    batch = batch or batch_for(model.to(DEVICE))
    expected = step(model, batch, **options)
    assert pathsum.patch(model) is model
    with mock.patch("torch.nn.functional.ctc_loss", side_effect=AssertionError):
        assert_same_step(step(model, batch, **options), expected)


@pytest.mark.parametrize("family", CTC_FAMILIES)
def test_every_ctc_family(family):
    check(tiny_model(family))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_ctc_with_each_reduction_odd_padding_and_a_target_that_cannot_fit(reduction):
    model = tiny_model("wav2vec2", ctc_loss_reduction=reduction, ctc_zero_infinity=True).to(DEVICE)
    check(model, batch_for(model, [(3, -100, 4, 2, 4), (), (5,) * 30]))


@pytest.mark.parametrize("family", TRANSDUCERS)
@pytest.mark.parametrize("reduction", [None, "mean_volume", "mean_batch", "mean", "sum", "none"])
def test_a_transducer_with_each_reduction(family, reduction):
    check(tiny_model(family), **{"reduction": reduction} if reduction else {})


@pytest.mark.parametrize("family", TRANSDUCERS)
@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid", "linear", "gelu"])
def test_a_transducers_logits_are_made_only_for_an_activation_that_is_not_fused(family, activation):
    model, options = tiny_model(family, hidden_act=activation), {"sigma": 0.05} if family == "parakeet_tdt" else {}
    check(model, **options)
    model.joint.register_forward_hook(made := mock.Mock(return_value=None))
    assert (model(**batch_for(model)).logits is not None, made.called) == (activation == "gelu",) * 2


def test_other_durations():
    """Without a duration of 0, transformers' own gradient is NaN."""
    check(tiny_model("parakeet_tdt", durations=[0, 1, 2, 4, 8]))
    batch = batch_for(model := tiny_model("parakeet_tdt", durations=[1, 2]))
    expected, (loss, gradients) = model(**batch).loss, step(pathsum.patch(model), batch)
    assert_close(loss, expected)
    assert all(each.isfinite().all() for each in gradients.values())


@pytest.mark.parametrize("family", ["parakeet_ctc", *TRANSDUCERS])
def test_only_this_instance_changes_and_only_until_it_is_unpatched(family):
    model = tiny_model(family).eval()
    other, batch, kind, own = copy.deepcopy(model), batch_for(model), type(model), model.loss_function
    pathsum.patch(pathsum.patch(model))
    assert (type(other), other.loss_function, model.loss_function.__module__) == (
        kind,
        own,
        "pathsum.integrations.losses",
    )
    assert (list(model.state_dict()), inspect.signature(model.forward)) == (
        list(other.state_dict()),
        inspect.signature(other.forward),
    )
    unlabelled = {key: value for key, value in batch.items() if key != "labels"}
    assert torch.equal(model(**unlabelled).logits, other(**unlabelled).logits)
    ours, theirs = (each(**batch, return_dict=False) for each in (model, other))
    assert_close(ours, theirs[: len(theirs) - (family in TRANSDUCERS)])
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert (type(twin), twin.loss_function) == (type(model), model.loss_function)
    assert (pathsum.unpatch(model), type(model), model.loss_function) == (model, kind, own)
    assert torch.equal(model(**batch).logits, other(**batch).logits)


def test_what_cannot_be_patched_is_refused_by_name():
    class Mine(transformers.Wav2Vec2ForCTC):
        def forward(self, input_values):
            return input_values

    known = tiny_model("wav2vec2")
    for unknown in (known.wav2vec2, Mine(known.config), torch.nn.Linear(1, 1)):
        with pytest.raises(ValueError, match=f"does not know {type(unknown).__name__}"):
            pathsum.patch(unknown)
    known.loss_function = print
    with pytest.raises(ValueError, match="Wav2Vec2ForCTC has a loss_function of its own"):
        pathsum.patch(known)
    wrapped = tiny_model("parakeet_tdt")
    wrapped.forward = functools.partial(wrapped.forward)
    with pytest.raises(ValueError, match="ParakeetForTDT's forward is wrapped"):
        pathsum.patch(wrapped)


@pytest.mark.parametrize("family", KINDS)
def test_a_bad_label_is_named(family):
    model = pathsum.patch(tiny_model(family).to(DEVICE))
    (batch := batch_for(model))["labels"][1, 0] = -7
    with pytest.raises(ValueError, match=r"targets\[1, 0\] is -7"):
        model(**batch)


@pytest.mark.parametrize("family", KINDS)
def test_autocast_with_gradient_checkpointing(family, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # On some processors it has no LSTM in bfloat16.
    model = tiny_model(family).to(DEVICE)
    model.gradient_checkpointing_enable({"use_reentrant": False})

    def in_bfloat16(**batch):
        with torch.autocast(DEVICE, torch.bfloat16):
            return model(**batch)

    expected = step(model, batch := batch_for(model), in_bfloat16)
    assert_same_step(step(pathsum.patch(model), batch, in_bfloat16), expected, 0.03)


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("head", ["target_modules", "modules_to_save"])
@pytest.mark.parametrize("is_patched_first", [False, True])
def test_lora_also_on_the_last_layer(family, head, is_patched_first):
    peft, model = pytest.importorskip("peft"), tiny_model(family).to(DEVICE)
    options = {"target_modules": ["q_proj"], "modules_to_save": [], "init_lora_weights": False}
    options[head].append("lm_head" if family == "wav2vec2" else "head")
    batch = batch_for(model)
    model = peft.get_peft_model(pathsum.patch(model) if is_patched_first else model, peft.LoraConfig(**options))
    found = step(model if is_patched_first else pathsum.patch(model), batch)
    assert (model(**batch).logits is None) == (family in TRANSDUCERS)
    assert_same_step(found, step(pathsum.unpatch(model), batch))


@pytest.mark.parametrize("family", ["wav2vec2", "parakeet_tdt"])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled(family, backend):
    model = tiny_model(family).to(DEVICE)
    expected = step(model, batch := batch_for(model))
    assert_same_step(step(pathsum.patch(model), batch, torch.compile(model, backend=backend)), expected)


def gradients_of(wrap, rows):
    """Batch norm would differ with the batch, so it keeps its running statistics."""
    found = []
    for family in ("wav2vec2", "parakeet_tdt"):
        torch.manual_seed(0)
        model = pathsum.patch(tiny_model(family, ctc_loss_reduction="mean").eval())
        found.append(step(model, {key: value[rows] for key, value in batch_for(model).items()}, wrap(model)))
    return found


def work(rank, folder):
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    torch.save(gradients_of(torch.nn.parallel.DistributedDataParallel, slice(rank, rank + 1)), folder / str(rank))
    dist.destroy_process_group()


def test_two_processes_get_the_gradients_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    alone = gradients_of(lambda model: model, slice(None))
    torch.multiprocessing.spawn(work, (tmp_path,), nprocs=2)
    for first, second, expected in zip(*(torch.load(tmp_path / rank) for rank in "01"), alone, strict=True):
        assert_same_step(((first[0] + second[0]) / 2, first[1]), expected)


@pytest.mark.parametrize("family", KINDS)
def test_trainer_trains_evaluates_and_saves_alike(family, tmp_path):
    pytest.importorskip("accelerate")
    plain, losses = tiny_model(family), []
    batch, patched = batch_for(plain), pathsum.patch(copy.deepcopy(plain))
    rows = [{key: value[i] for key, value in batch.items()} for i in (0, 1, 1, 0)]
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2, "optim": "sgd"}
    for name, model in {"plain": plain, "patched": patched}.items():
        arguments = transformers.TrainingArguments(tmp_path / name, learning_rate=0.1, disable_tqdm=True, **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        losses.append((trainer.train().training_loss, trainer.evaluate(rows)["eval_loss"]))
        model.save_pretrained(tmp_path / name)
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    assert (tmp_path / "patched/config.json").read_text() == (tmp_path / "plain/config.json").read_text()
    loaded = type(plain).from_pretrained(tmp_path / "patched").to(DEVICE)
    assert_close(loaded.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "checkpoint",
    [
        None,
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("facebook/wav2vec2-base-960h", "nvidia/parakeet-tdt-0.6b-v3")
        ),
    ],
)
def test_the_example_fine_tunes(checkpoint, tmp_path):
    """Of a real checkpoint, it teaches a word that the sample does not say."""
    pytest.importorskip("pathsum.speech", exc_type=ImportError)
    example, name = (
        runpy.run_path(str(EXAMPLES / "finetune.py")),
        checkpoint or models.saved(models.letter_model, tmp_path),
    )
    (folder := tmp_path / "data").mkdir()
    shutil.copy(EXAMPLES / "sample.flac", folder)
    text = (EXAMPLES / "sample.txt").read_text().replace("voice", "noise").strip() if checkpoint else "A bad cab"
    (folder / "sample.txt").write_text(text if "parakeet" in str(name) else text.replace(",", "").replace(".", ""))
    np.random.seed(0)
    example["main"]([str(folder), "-o", str(tmp_path / "tuned"), "--model", str(name), "--epochs", "3"])

    def loss_of(name):
        processor, config = (
            kind.from_pretrained(name) for kind in (transformers.AutoProcessor, transformers.AutoConfig)
        )
        rows = [
            (path, example["tokenize"](processor.tokenizer, path, words))
            for path, words in example["read_pairs"](folder)
        ]
        model = example["TRANSDUCERS"].get(config.model_type, transformers.AutoModelForCTC).from_pretrained(name)
        with torch.no_grad():
            batch = example["collate"](rows, processor.feature_extractor, config)
            assert_close(loss := model(**batch).loss, pathsum.patch(model)(**batch).loss, rtol=1e-4, atol=1e-5)
        return loss

    assert loss_of(tmp_path / "tuned") < loss_of(name)
