"""The transducer search against its reference, and the properties that it promises."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import pathsum
from pathsum.search import LinearJoiner, LSTMPredictor, NgramLM, TransducerDecoder
from pathsum.search.transducer import beams
from tests.reference import transducer_search as reference
from tests.reference.fusion import fusion_score
from tests.transducers import VARIANTS, WIDTH, assert_same, frames_for, small

slow = pytest.mark.slow_if_interpreted
CASES = [
    pytest.param("rnnt", "lstm", 1, {}, id="rnnt-greedy"),
    pytest.param("tdt", "lstm", 3, {}, id="tdt-beam"),
    pytest.param(
        "rnnt", "stateless", 3, {"blank": 0, "activation": "relu", "tokens": 300, "blank_bias": 5}, id="rnnt-beam"
    ),
    pytest.param("tdt", "bare lstm", 1, {"activation": "sigmoid", "blank_bias": 1.5}, id="tdt-greedy", marks=slow),
    pytest.param("multiblank", "embedding", 1, {"blank": 9, "activation": None}, id="multiblank-greedy", marks=slow),
    pytest.param("multiblank", "lstm", 4, {}, id="multiblank-beam", marks=slow),
]
cases = pytest.mark.parametrize(("variant", "predictor", "size", "options"), CASES)


@pytest.fixture(autouse=True)
def _without_cudnn():
    """Its LSTM and its convolution would round to TensorFloat-32."""
    with torch.backends.cudnn.flags(enabled=False):
        yield


@pytest.fixture
def _equal_rows_have_equal_products(interpreted, monkeypatch):
    """As on a GPU. In the interpreter's float32 product, a row's last digits depend on its place."""
    if interpreted:
        matmul = np.matmul
        monkeypatch.setattr(np, "matmul", lambda a, b, dtype: matmul(a, b, dtype=np.float64).astype(dtype))


def expected_for(model, frames, size):
    return reference.greedy(model.reference(frames)) if size == 1 else reference.beam(model.reference(frames), size)


def streamed(decoder, frames, lengths, most, boost=None):
    """In chunks of random lengths, which differ between the utterances."""
    stream, rests = decoder.open(len(frames), boost), [row[:n] for row, n in zip(frames, lengths, strict=True)]
    while any(map(len, rests)):
        chunks = [rest[: torch.randint(most + 1, ())] for rest in rests]
        stream.advance(nn.utils.rnn.pad_sequence(chunks, True, torch.nan), list(map(len, chunks)))
        rests = [rest[len(chunk) :] for rest, chunk in zip(rests, chunks, strict=True)]
    return stream.finish()


@cases
def test_it_equals_the_reference(device, interpreted, variant, predictor, size, options):
    model, lengths = small(device, variant, predictor, **options), [10, 0, 3] if interpreted else [40, 0, 1, 23, 31]
    found = model.decoder(beam_size=size).decode(frames := frames_for(lengths, device), lengths)
    assert found[0][0].tokens
    for hypotheses, row, length in zip(found, frames, lengths, strict=True):
        assert_same(hypotheses, expected_for(model, row[:length], size))


@pytest.mark.parametrize(("variant", "predictor", "size", "options"), [CASES[0], CASES[1], CASES[4]])
def test_any_predictor_and_joiner_work(device, variant, predictor, size, options):
    model, lengths = small(device, variant, predictor, **options), [4, 9]
    found = model.decoder(False, beam_size=size).decode(frames := frames_for(lengths, device), lengths)
    for hypotheses, row, length in zip(found, frames, lengths, strict=True):
        assert_same(hypotheses, expected_for(model, row[:length], size))


def test_the_likeliest_labels_may_lie_anywhere(device):
    """A GPU reads columns that are 128 apart in one lane. The joiner's logits are the frames."""
    logits = torch.full((2, 1, 700), -math.inf)
    logits[0, 0], logits[1, 0, [5, 133, 261]] = torch.randn(700), torch.tensor([1.0, 3, 2])
    logits[0, 0, [7, 135, 263, 391, 9, 137]] = torch.tensor([5.0, 9, 7, 8, 6, 10])
    decoder = TransducerDecoder(
        lambda tokens, _: (tokens, None), lambda frames, _: frames, blank=0, beam_size=8, max_symbols_per_frame=1
    )
    for found, row, count in zip(decoder.decode(logits.to(device)), logits, [8, 3], strict=True):
        assert [each.tokens for each in found] == row[0].topk(count).indices[:, None].tolist()


@slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_wide_beam_equals_exhaustive_search(device, variant):
    tokens = 3 + len(VARIANTS[variant].get("big_blank_durations", ()))
    model, frames = small(device, variant, "stateless", tokens, blank_bias=0), frames_for([2], device)
    (found,) = model.decoder(False, beam_size=128 if variant == "tdt" else 64).decode(frames)
    expected = reference.exhaustive(model.reference(frames[0]))
    assert len(expected) == 31
    assert [each.tokens for each in found] == [list(path.tokens) for path in expected]
    assert [each.score for each in found] == pytest.approx([path.score for path in expected], abs=1e-4)


def test_a_joint_loss_plugs_in_and_a_wide_beams_scores_are_minus_its_values():
    predictor, loss = nn.Embedding(2, WIDTH), pathsum.nn.JointRNNTLoss(WIDTH, 2, -1, dropout=0.5)
    decoder, frames = TransducerDecoder(predictor, loss, beam_size=64), frames_for([3], "cpu")
    assert decoder.is_fused
    found = [each for each in decoder.decode(frames)[0] if len(each.tokens) < 10]
    assert len(found) == 10
    for each in found:
        targets = torch.tensor([each.tokens], dtype=torch.long)
        value = loss.eval()(frames, predictor(torch.tensor([[1, *each.tokens]])), targets, [3], [len(each.tokens)])
        assert each.score == pytest.approx(-value.item(), abs=1e-4)


@slow
@cases
@pytest.mark.usefixtures("_equal_rows_have_equal_products")
def test_a_stream_gives_what_the_whole_gives(device, interpreted, variant, predictor, size, options):
    model, lengths = small(device, variant, predictor, **options), [9, 5] if interpreted else [30, 0, 17]
    decoder, frames = model.decoder(beam_size=size), frames_for(lengths, device)
    whole = decoder.decode(frames, lengths)
    assert streamed(decoder, frames, lengths, 2) == whole
    assert streamed(decoder, frames, lengths, 11) == whole


@pytest.mark.usefixtures("_equal_rows_have_equal_products")
def test_a_stream_tells_what_it_has_so_far_and_long_chunks_go_in_pieces(device, monkeypatch):
    decoder, frames = small(device).decoder(), frames_for([5], device)
    whole, stream = decoder.decode(frames), decoder.open()
    assert stream.advance(frames[:, :0])[0][0].tokens == []
    monkeypatch.setattr(beams, "MAX_PIECE", 2)
    (so_far,) = stream.advance(frames[:, :3])[0]
    assert so_far.tokens == whole[0][0].tokens[: sum(frame < 3 for frame in whole[0][0].frames)]
    assert stream.advance(frames[:, 3:]) == whole == stream.finish()


@pytest.mark.parametrize(("variant", "predictor", "size", "options"), CASES[:2])
def test_an_utterance_does_not_depend_on_its_batch(native, variant, predictor, size, options):
    lengths = torch.randint(30, (70,)).tolist()
    decoder, frames = small(native, variant, predictor, **options).decoder(beam_size=size), frames_for(lengths, native)
    together = decoder.decode(frames, torch.tensor(lengths, device=native))
    for b in range(0, 70, 7):
        assert decoder.decode(frames[b : b + 1, : lengths[b]]) == together[b : b + 1]


@slow
@pytest.mark.parametrize(("variant", "size"), [("rnnt", 1), ("tdt", 3)])
def test_a_model_that_never_emits_a_blank_ends(device, variant, size):
    model = small(device, variant, blank_bias=-math.inf, max_symbols_per_frame=3)
    if variant == "tdt":
        model.joiner.linear.bias.data[[-3, -1]] = -math.inf
    best = model.decoder(beam_size=size).decode(frames_for([2], device))[0][0]
    assert (best.frames, best.durations) == ([0, 0, 0, 1, 1, 1], [0, 0, 1, 0, 0, 1])
    assert math.isfinite(best.score)


@slow
@pytest.mark.parametrize(("variant", "predictor", "size", "options"), CASES[:3])
def test_nan_stops_its_own_utterance(device, variant, predictor, size, options):
    decoder, frames = small(device, variant, predictor, **options).decoder(beam_size=size), frames_for([7, 7], device)
    clean, frames[0, 3:6, 0] = decoder.decode(frames), torch.nan
    (stopped,), other = decoder.decode(frames)
    assert math.isnan(stopped.score)
    assert all(frame < 3 for frame in stopped.frames)
    assert other == clean[1]


def test_changed_weights_are_seen(native):
    model, frames = small(native), frames_for([12], native)
    decoder = model.decoder()
    for parameter in [*model.predictor.parameters(), *model.joiner.parameters()]:
        before = decoder.decode(frames)
        parameter.data.copy_(parameter.data.flip(0))
        assert decoder.decode(frames) != before
    assert_same(decoder.decode(frames)[0], expected_for(model, frames[0], 1))


@pytest.mark.parametrize("kind", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_other_types_and_strides(native, kind):
    model, frames = small(native), frames_for([6, 6], native).to(kind).mT.contiguous().mT
    model.predictor.to(kind), model.joiner.to(kind)
    found = TransducerDecoder(*model[:2], blank=-1, **model.options).decode(frames)
    for (best,), row in zip(found, frames, strict=True):
        (expected,) = expected_for(model, row, 1)
        assert best.tokens == list(expected.tokens)
        assert best.score == pytest.approx(expected.score, rel=max(8 * torch.finfo(kind).eps, 1e-5))


def test_a_layer_with_a_hook_is_called():
    model, frames = small("cpu"), frames_for([6], "cpu")
    decoder = model.decoder()
    assert decoder.decode(frames)[0][0].tokens
    model.joiner.linear.register_forward_hook(lambda _, __, logits: logits + 99 * (torch.arange(21) == 20))
    assert not decoder.is_fused
    assert decoder.decode(frames)[0][0].tokens == []


TOKENS = ["▁a", "▁b", "a", "b", "▁ab", ",", "<blank>"]
ARPA = """\\data\\
ngram 1=6
ngram 2=2

\\1-grams:
-99 <s> -0.3
-0.9 </s>
-0.5 A -0.2
-1.1 AB -0.4
-1.4 BA
-0.8 B

\\2-grams:
-0.1 <s> AB
-0.2 A B

\\end\\
"""
WEIGHTS = {"lm_weight": 0.6, "word_bonus": 0.8, "unknown_penalty": 0.3}


@pytest.fixture
def lm(tmp_path):
    (tmp_path / "lm.arpa").write_text(ARPA)
    return NgramLM(tmp_path / "lm.arpa")


def test_a_beams_scores_hold_the_language_model_and_the_bonuses(device, lm):
    model = small(device, "tdt", "embedding", len(TOKENS), blank_bias=0, max_symbols_per_frame=1, durations=(1,))
    boosts, frames = [{"a b": 2.0, "Ba": 1.0}, {}], frames_for([2, 1], device)
    found = model.decoder(beam_size=4, tokens=TOKENS, lm=lm, **WEIGHTS).decode(frames, [2, 1], boosts)
    for hypotheses, row, length, boost in zip(found, frames, [2, 1], boosts, strict=True):
        paths = {path.tokens: path.score for path in reference.exhaustive(model.reference(row[:length]))}
        assert hypotheses == sorted(hypotheses, key=lambda each: -each.score)
        for each in hypotheses:
            acoustic = each.score - fusion_score(each.text, lm, boost=boost, **WEIGHTS)
            if len(each.tokens) == length:  # It has one path, so pruning takes nothing from its score.
                assert acoustic == pytest.approx(paths[tuple(each.tokens)], abs=1e-4)
            assert acoustic <= paths[tuple(each.tokens)] + 1e-4


@pytest.mark.parametrize("size", [1, pytest.param(4, marks=slow)])
def test_a_boosted_phrase_wins_where_the_model_nearly_has_it(device, size):
    """The frames are the logits."""
    frames = torch.full((2, 4, len(TOKENS)), -9.0)
    frames[:, [0, 0, 1, 1, 2, 2, 3], [0, 1, 6, 2, 3, 2, 6]] = torch.tensor([1.0, 0.8, 1, -5, 1, 0.8, 1])
    joiner = LinearJoiner(nn.Linear(7, 7, False), None)
    joiner.linear.weight.data = torch.eye(7)
    predictor = nn.Embedding.from_pretrained(torch.zeros(7, 7)).to(device)
    decoder = TransducerDecoder(
        predictor, joiner.to(device), blank=-1, tokens=TOKENS, beam_size=size, max_symbols_per_frame=1
    )
    plain = decoder.decode(frames := frames.to(device))
    found = decoder.decode(frames, boost=(each for each in [{"BA": 6.0}, None]))
    assert (plain[0][0].text, found[0][0].text, found[0][0].frames) == ("ab", "ba", [0, 2])
    assert found[0][0].score == pytest.approx(plain[0][0].score - 0.4 + 6, abs=0.01)
    assert found[1] == plain[1]


@slow
@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.usefixtures("_equal_rows_have_equal_products")
def test_a_stream_carries_the_language_models_state(device, interpreted, lm, size):
    model, lengths = small(device, "rnnt", "embedding", len(TOKENS), blank_bias=1), [6, 0] if interpreted else [25, 0]
    decoder, frames = model.decoder(beam_size=size, tokens=TOKENS, lm=lm, **WEIGHTS), frames_for(lengths, device)
    whole = decoder.decode(frames, lengths, ["ab a"])
    assert streamed(decoder, frames, lengths, 3, ["ab a"]) == whole
    assert whole[1][0].score == pytest.approx(fusion_score("", lm, **WEIGHTS))
    assert decoder.decode(frames[1:, :0]) == whole[1:]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"blank": None}, TypeError, "blank must be given"),
        ({"blank": 21}, ValueError, "blank is 21, but the vocabulary has 21"),
        ({"blank": 1, "big_blank_durations": [2, 4]}, ValueError, "no room below it"),
        ({"durations": [0]}, ValueError, "one must be above 0"),
        ({"durations": [1], "big_blank_durations": [2]}, ValueError, "not both"),
        ({"beam_size": 0}, ValueError, "beam_size is 0, but must be from 1 to 128"),
        ({"max_symbols_per_frame": 0}, ValueError, "max_symbols_per_frame is 0"),
        ({"start_token": 21}, ValueError, "21 embeddings, but may be given the token 21"),
        ({"tokens": list("abc"), "blank": 0}, ValueError, "tokens has 3 names"),
        ({"lm": "lm.arpa"}, ValueError, "lm needs the decoder's `tokens`"),
        ({"lm_weight": -1}, ValueError, "lm_weight is -1"),
        ({"predictor": nn.Embedding(21, 8)}, ValueError, "the joiner takes 16 features, but .* gives 8"),
        ({"predictor": "lstm"}, TypeError, "predictor must be a module or a function"),
        ({"predictor": lambda tokens, _: tokens}, TypeError, "must return its output and its state"),
        ({"predictor": lambda tokens, _: (torch.zeros(1, WIDTH), torch.zeros(2, 1))}, ValueError, "a row for each"),
        ({"joiner": lambda *_: torch.zeros(1, 1, 21)}, ValueError, "the joiner's result must be N×V"),
        ({"joiner": lambda *_: torch.zeros(1, 21)}, ValueError, "the joiner must return 2×21 logits"),
    ],
)
def test_bad_options_are_named(options, error, message):
    model = small("cpu")
    options = {"predictor": model.predictor, "joiner": model.joiner, "blank": -1} | options
    with pytest.raises(error, match=message):
        TransducerDecoder(**options).decode(frames_for([2, 2], "cpu"))


def test_bad_calls_are_named_and_leave_a_stream_whole():
    decoder, frames = small("cpu").decoder(), frames_for([4, 4], "cpu")
    stream = decoder.open(2)
    with pytest.raises(ValueError, match="the frames have 3 features, but the joiner takes 16"):
        stream.advance(frames[..., :3])
    with torch.inference_mode():
        stream.advance(frames[:, :2])
    for call, message in [
        ((frames[0],), "chunk must be B×T×H"),
        ((frames[:1],), "chunk has 1 utterances, but the stream has 2"),
        ((frames[..., :3],), "unlike the chunks before it"),
        ((frames, [5, 1]), r"lengths\[0\] is 5"),
    ]:
        with pytest.raises(ValueError, match=message):
            stream.advance(*call)
    stream.advance(frames[:, 2:])
    assert stream.finish() == decoder.decode(frames)
    with pytest.raises(RuntimeError, match="has finished"):
        stream.advance(frames)
    with pytest.raises(ValueError, match="boost needs the decoder's `tokens`"):
        decoder.decode(frames, boost=["a"])
    with pytest.raises(TypeError, match="one direction"):
        LSTMPredictor(nn.Embedding(2, 2), nn.LSTM(2, 2, bidirectional=True))
    assert decoder.decode(frames[:0]) == []
