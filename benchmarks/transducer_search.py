"""Decoding 15 s of Parakeet's frames: our searches, transformers', NeMo's label looping, and the encoder's time."""

import copy
import difflib
import functools
import string
import warnings

import torch

from benchmarks import scripted
from benchmarks.ctc_clips import distractors, language_model
from benchmarks.decoding import SHARED
from benchmarks.measure import Meter, require
from benchmarks.peers import nemo_label_looping, transformers
from benchmarks.training import parakeet_config

SHAPE = "clips, frames, tokens, labels a clip"
CASES = {"TDT": 32, "TDT, one clip": 1, "RNN-T": 32, "RNN-T, one clip": 1}
FEATURES, FRAMES, PHRASES = 1501, 188, 1000


@functools.lru_cache(1)
def scripted_model(kind, device):
    """On a CPU the encoder would take minutes, and so has no layers. In bfloat16 the peers' LSTM would be slower."""
    config = parakeet_config(kind)
    config.encoder_config.num_hidden_layers *= device.type == "cuda"
    with device:
        model = getattr(transformers(), f"ParakeetFor{kind.replace('-', '')}")(config).eval()
        codes = scripted.set_weights(model)
    model.generation_config.update(
        decoder_start_token_id=config.blank_token_id,
        pad_token_id=config.pad_token_id,
        eos_token_id=3,
        suppress_tokens=list(range(config.vocab_size, model.joint.head.out_features)) or None,
    )
    return model.to(torch.float16 if device.type == "cuda" else torch.float32), codes


def fusion_for(vocabulary):
    """The decoder's options, and the phrases. The tokens are letters, and the model's words as words and as endings."""
    words = [word for word in language_model().words if word.isalpha() and len(word) > 1]
    words = ["'", *string.ascii_uppercase, *words[:: len(words) // vocabulary]]
    tokens = [mark + word for word in words for mark in ("▁", "")][: vocabulary - 1]
    return {"tokens": tokens, "lm": language_model()}, distractors()[:PHRASES]


def _transformers_search(model, frames):
    """`generate`, on a model whose encoder answers at once."""
    output = transformers().models.parakeet.modeling_parakeet.ParakeetEncoderModelOutput
    model = copy.copy(model)
    model.get_audio_features = lambda **_: output(last_hidden_state=frames, pooler_output=frames)
    features, others = (
        frames.new_zeros(len(frames), FEATURES, 1),
        {model.config.blank_token_id, model.config.pad_token_id},
    )

    def call():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            rows = model.generate(input_features=features).sequences.tolist()
        return [[token for token in row if token not in others] for row in rows]

    return call


class _ForNemo:
    """Parakeet's layers, with the methods that NeMo asks of its decoder and its joint."""

    def __init__(self, model):
        self.layers, self.joint, self.parameters = model.decoder, model.joint, model.joint.parameters
        self.project_prednet, self.project_encoder = model.decoder.decoder_projector, lambda frames: frames
        self.num_classes_with_blank = model.joint.head.out_features

    def initialize_state(self, like):
        return tuple(like.new_zeros(self.layers.lstm.num_layers, len(like), like.shape[-1]) for _ in range(2))

    def predict(self, labels, state, **_):
        return self.layers.lstm(self.layers.embedding(labels), state)

    def joint_after_projection(self, frames, predicted):
        return self.joint(frames[:, :, None], predicted[:, None])

    def clone_state(self, state):
        return tuple(part.clone() for part in state)

    def batch_replace_states_all(self, src_states, dst_states, batch_size=None):
        for source, target in zip(src_states, dst_states, strict=True):
            target[:, :batch_size].copy_(source[:, :batch_size])

    def batch_replace_states_mask(self, src_states, dst_states, mask, other_src_states=None):
        for source, target, other in zip(src_states, dst_states, other_src_states or dst_states, strict=True):
            torch.where(mask[None, :, None], source, other, out=target)


def _nemo_search(model, frames):
    """With CUDA graphs on a GPU, as is its default."""
    nemo, layers, config = nemo_label_looping(), _ForNemo(model), model.config
    options = {"blank_index": config.blank_token_id, "max_symbols_per_step": config.max_symbols_per_step}
    if hasattr(config, "durations"):
        search = nemo.GreedyBatchedTDTLabelLoopingComputer(layers, layers, durations=config.durations, **options)
    else:
        search = nemo.GreedyBatchedRNNTLabelLoopingComputer(layers, layers, **options)
    lengths = torch.full((len(frames),), FRAMES, device=frames.device)

    def call():
        found = search(frames, lengths)[0]
        return [
            row[:count] for row, count in zip(found.transcript.tolist(), found.current_lengths.tolist(), strict=True)
        ]

    return call


def searches(model, frames):
    """Each returns the best tokens of each clip, as lists."""
    from pathsum.integrations.parakeet import decoder_for

    def ours(boost=None, **options):
        decoder = decoder_for(model, **options)
        return lambda: [hypotheses[0].tokens for hypotheses in decoder.decode(frames, boost=boost)]

    calls = {"pathsum": ours(), "pathsum, beam 4": ours(beam_size=4)}
    if SHARED.is_dir():
        options, phrases = fusion_for(model.config.vocab_size)
        calls["pathsum, n-grams and 1,000 phrases"] = ours(phrases, **options)
    calls["transformers"] = _transformers_search(model, frames)
    return calls | ({"NeMo": _nemo_search(model, frames)} if nemo_label_looping() else {})


def _agreement(found, expected):
    return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in zip(found, expected, strict=True)) / len(found)


@torch.no_grad()
def _row(meter, case):
    model, codes = scripted_model(case.split(",")[0], meter.device)
    with meter.device:
        frames = scripted.frames_for(codes, CASES[case], FRAMES).to(model.dtype)
        features = torch.randn(len(frames), FEATURES, model.config.encoder_config.num_mel_bins, dtype=model.dtype)
    calls = searches(model, frames)
    if not meter.on_gpu and case != "TDT":  # The job would take too long.
        calls = {name: call for name, call in calls.items() if not name.startswith("pathsum,")}
    found = {name: call() for name, call in calls.items()}
    for name, tokens in found.items():
        # The peers round their logits to float16 on a GPU. A beam and a language model choose some other tokens.
        least = 0.8 if name.startswith("pathsum") else 0.98 if meter.on_gpu else 1
        require((share := _agreement(tokens, found["pathsum"])) >= least, f"{name} shares {share:.1%} of our tokens")
    if meter.on_gpu:
        calls["the encoder alone"] = lambda: model.get_audio_features(features)
        calls["the encoder alone"]()
    labels = round(sum(map(len, found["pathsum"])) / len(frames))
    return meter.row(case, (len(frames), FRAMES, model.config.vocab_size, labels), None, calls) | {"threads": 1}


def rows(device, cases):
    """Wall time alone. The CPU has one thread and one turn: the peers take seconds."""
    if not transformers():
        return []
    threads, meter = torch.get_num_threads(), Meter(device, turns=3 if device.type == "cuda" else 1, profiles=False)
    torch.set_num_threads(1)
    found = [_row(meter, case) for case in cases if meter.on_gpu or case != "RNN-T, one clip"]
    torch.set_num_threads(threads)
    return found
