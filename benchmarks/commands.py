"""The speech commands from file to file, with the model loaded, beside their peers and the model alone.

The models have their real sizes and do all their work. Their weights are random, so the last layer's output is
replaced by one that has labels as often as speech does.
"""

import contextlib
import copy
import functools
import io
import itertools
import json
import string
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from benchmarks import scripted
from benchmarks.decoding import SHARED
from benchmarks.measure import Meter, require
from benchmarks.peers import torchaudio_functional, transformers
from benchmarks.tables import ROOT
from benchmarks.training import parakeet_config
from pathsum.cli import main

SHAPE = "files, seconds, words"
CASES = ["transcribe WAV", "transcribe FLAC", "align", "align-corpus"]
RATE, CLIP_SECONDS, WORDS_A_LINE = 16_000, 15, 12
SIZES = {"cuda": (3600, 2000), "cpu": (30, 6)}
"""The long recording's seconds, and the corpus's clips."""
BATCHES = {"cuda": (120, 120), "cpu": (1, 1)}
"""Of clips of 15 s: for the model alone, and for transformers' pipeline. Smaller batches were slower."""


def _loaded(network, extractor, tokenizer, device):
    """Our adapter for a network in memory; the network as transformers has it, in our type; and the tokenizer."""
    from pathsum.speech.models import families

    with tempfile.TemporaryDirectory() as folder, mock.patch("pathsum.speech.models.hub.pretrained_network") as load:
        for part in network.config, extractor, tokenizer:
            part.save_pretrained(folder)
        load.return_value = copy.deepcopy(network.eval(), {id(each): each for each in network.parameters()})
        model = families.load(folder, device)
    for part in (network.encoder.subsampling, network.encoder.layers) if model.is_transducer else [network]:
        part.to(model.dtype)
    return model, network, tokenizer


def _replace_output(layer, rows):
    layer.register_forward_hook(lambda _, __, output: output.copy_(rows[: output.shape[1]]))


@functools.lru_cache(1)
def parakeet(device):
    import tokenizers

    library, config = transformers(), parakeet_config("TDT")
    with device:
        network = library.ParakeetForTDT(config)
        _replace_output(network.encoder_projector, scripted.frames_for(scripted.set_weights(network), 1, 400)[0])
    suppressed = list(range(config.vocab_size, network.joint.head.out_features))
    network.generation_config.update(decoder_start_token_id=config.blank_token_id, suppress_tokens=suppressed)
    syllables = map("".join, itertools.product(string.ascii_lowercase, repeat=3))
    names = ["<unk>", "<s>", "<pad>", "</s>", *(mark + each for each in syllables for mark in ("▁", "", "▁a"))]
    pieces = [(name, -1.0) for name in (*names[: config.blank_token_id], "<blank>")]
    splitter = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))
    splitter.decoder = tokenizers.decoders.Metaspace()
    special = {"unk_token": "<unk>", "pad_token": "<pad>", "extra_special_tokens": ["<blank>"]}
    tokenizer = library.ParakeetTokenizer(tokenizer_object=splitter, **special)
    return _loaded(network, library.ParakeetFeatureExtractor(feature_size=128), tokenizer, device)


@functools.lru_cache(1)
def wav2vec2(device):
    library, named = transformers(), np.load(SHARED / "speech" / "emissions.npz")
    with device:
        network = library.Wav2Vec2ForCTC(library.Wav2Vec2Config())
    _replace_output(network.lm_head, torch.from_numpy(np.concatenate(list(named.values()))).to(device))
    with tempfile.TemporaryDirectory() as folder:
        table = map(str.split, (SHARED / "speech" / "tokens.txt").read_text().splitlines())
        (path := Path(folder, "vocab.json")).write_text(json.dumps({name: int(column) for name, column in table}))
        return _loaded(network, library.Wav2Vec2FeatureExtractor(), library.Wav2Vec2CTCTokenizer(str(path)), device)


def speech(seconds):
    from pathsum.speech import read_audio

    return np.resize(read_audio(ROOT / "examples" / "sample.flac", RATE), round(seconds * RATE))


def write(path, samples):
    import av

    from pathsum.speech import audio

    with av.open(str(path), "w") as container:
        stream = container.add_stream("flac" if path.suffix == ".flac" else "pcm_s16le", rate=RATE, layout="mono")
        for at in range(0, len(samples), 1 << 20):
            frame = av.AudioFrame.from_ndarray(audio.as_pcm(samples[at : at + (1 << 20)])[None], "s16", "mono")
            frame.sample_rate = RATE
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def command(model, *words):
    """Returns what it prints."""
    with (
        mock.patch("pathsum.speech.models.families.load", return_value=model),
        mock.patch("pathsum.speech.models.hub.revision_of", return_value=0),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        require(main([*map(str, words), "--device", str(model.device)]) == 0, f"{words[0]} failed")
    return printed.getvalue()


def model_alone(model, network, seconds):
    """As transformers runs it, in our type, on full batches of features that are already on the device."""
    size = BATCHES[model.device.type][0]
    features = model.features([speech(CLIP_SECONDS)] * size).values.to(model.dtype)
    network = network.encoder if model.is_transducer else network

    @torch.no_grad()
    def call():
        for done in range(0, count := round(seconds / CLIP_SECONDS), size):
            network(features[: count - done])

    return call


def transformers_pipeline(model, network, tokenizer, samples):
    """It gets the samples decoded and cut, and gives text without times."""
    options = {"tokenizer": tokenizer, "feature_extractor": model.extractor, "device": model.device}
    shared = {id(network.encoder): network.encoder}  # It is in half precision already.
    network = copy.deepcopy(network, shared)
    for part in network.encoder_projector, network.decoder, network.joint:
        part.to(model.dtype)
    pipeline = transformers().pipeline("automatic-speech-recognition", network, **options)
    clips = np.array_split(samples, len(samples) // (CLIP_SECONDS * RATE))

    def call():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return [each["text"] for each in pipeline(clips, batch_size=BATCHES[model.device.type][1])]

    return call


def _transcribe(meter, case, folder):
    (model, network, tokenizer), seconds = parakeet(meter.device), SIZES[meter.device.type][0]
    path = write(folder / f"talk.{case.split()[1].lower()}", samples := speech(seconds))
    calls = {"pathsum": functools.partial(command, model, "transcribe", path, "-o", folder / "talk.srt")}
    words = calls["pathsum"]().split()
    if "WAV" in case:
        calls["transformers"] = transformers_pipeline(model, network, tokenizer, samples)
        texts = calls["transformers"]()
        shared = np.mean([a == b for a, b in zip(words[:15], texts[0].split(), strict=False)])
        require(shared > 0.85 and abs(len(" ".join(texts).split()) / len(words) - 1) < 0.15, "the words")
    (alone := model_alone(model, network, seconds))()
    return meter.row(case, (1, seconds, len(words)), None, calls | {"the encoder alone": alone})


@torch.no_grad()
def torchaudio_recipe(model, network, audio, text, output):
    """That of its tutorial, with our model and our reader. A long recording is cut into our windows."""
    from pathsum.speech import read_audio, windows

    functional, columns = torchaudio_functional(), {name: i for i, name in enumerate(model.vocabulary.names)}
    parts, starts, words = [], [], text.read_text().split()
    for first, samples in windows.at_pauses([read_audio(audio, RATE)], RATE, model.hop):
        wave = torch.nn.functional.layer_norm(torch.tensor(samples, device=model.device), samples.shape)
        parts.append(network(wave[None].to(model.dtype)).logits.float().log_softmax(-1))
        starts += range(first, first + parts[-1].shape[1])
    targets = torch.tensor([[columns[letter] for letter in "|".join(words)]], dtype=torch.int32, device=model.device)
    path, scores = functional.forced_align(torch.cat(parts, 1), targets)
    spans, timed = iter(functional.merge_tokens(path[0], scores[0].exp())), []
    for word in words:
        own = list(itertools.islice(spans, len(word) + 1))[: len(word)]
        start, end = (starts[frame] * model.frame_seconds for frame in (own[0].start, own[-1].end - 1))
        timed.append({"word": word, "start": start, "end": end, "score": sum(s.score for s in own) / len(own)})
    output.write_text(json.dumps({"words": timed}))


def _write_text(path, words):
    lines = (" ".join(words[at : at + WORDS_A_LINE]) for at in range(0, len(words), WORDS_A_LINE))
    path.with_suffix(".txt").write_text("\n".join(lines))
    return len(words)


def _require_same_starts(ours, theirs):
    """Without refined edges, since the sound is not that of the scores."""
    starts = [[word["start"] for word in json.loads(path.read_bytes())["words"]] for path in (ours, theirs)]
    require((share := np.mean(np.abs(np.subtract(*starts)) < 0.05)) > 0.95, f"{share:.1%} of the starts agree")


def _align(meter, case, folder):
    (model, network, _), seconds = wav2vec2(meter.device), SIZES[meter.device.type][0]
    path = write(folder / "talk.wav", speech(seconds))
    words, text = _write_text(path, command(model, "transcribe", path).split()), path.with_suffix(".txt")
    calls = {"pathsum": functools.partial(command, model, "align", path, text, "-o", folder / "talk.json")}
    command(model, "align", path, text, "-o", folder / "frames.json", "--no-refine-edges")
    (alone := model_alone(model, network, seconds))()
    if torchaudio_functional():
        calls["torchaudio"] = functools.partial(torchaudio_recipe, model, network, path, text, folder / "peer.json")
    row = meter.row(case, (1, seconds, words), None, calls | {"the model alone": alone})
    if torchaudio_functional():  # It takes too long to run twice.
        _require_same_starts(folder / "frames.json", folder / "peer.json")
    return row


def write_corpus(model, folder, count):
    """Clips of 2 to 12 s, each with its text. Returns them, their seconds and their words."""
    folder.mkdir()
    lengths, samples = np.linspace(2, 12, 40), speech(12)
    kinds = [write(folder / f"{i}.wav", samples[: round(each * RATE)]) for i, each in enumerate(lengths[:count])]
    texts = {line.split()[0]: line.split()[1:] for line in command(model, "transcribe", folder).splitlines()}
    paths, words = [folder / f"{i}.wav" for i in range(count)], 0
    for i, path in enumerate(paths):
        path.write_bytes(kinds[i % len(kinds)].read_bytes())
        words += _write_text(path, texts[str(i % len(kinds))])
    return paths, round(np.resize(lengths, count).sum()), words


def _align_corpus(meter, case, folder):
    (model, network, _), runs = wav2vec2(meter.device), itertools.count()
    paths, seconds, words = write_corpus(model, folder / "in", SIZES[meter.device.type][1])
    few = write_corpus(model, folder / "few", min(len(paths), 40))[0]
    command(model, "align-corpus", folder / "few", "-o", folder / "warm", "--no-refine-edges")
    calls = {"pathsum": lambda: command(model, "align-corpus", folder / "in", "-o", folder / str(next(runs)))}
    (alone := model_alone(model, network, seconds))()

    def peer(paths=paths):
        for path in paths:
            torchaudio_recipe(model, network, path, path.with_suffix(".txt"), folder / f"{path.stem}.json")

    if torchaudio_functional():
        peer(few)
        _require_same_starts(*(each / f"{few[-1].stem}.json" for each in (folder / "warm", folder)))
        calls["torchaudio"] = peer
    return meter.row(case, (len(paths), seconds, words), None, calls | {"the model alone": alone})


def rows(device, cases):
    """With all threads, and on the CPU with one turn."""
    if not transformers() or not SHARED.is_dir():
        return []
    meter, found = Meter(device, turns=3 if device.type == "cuda" else 1), []
    for case in cases if meter.on_gpu else [case for case in cases if "FLAC" not in case]:
        job = {"transcribe": _transcribe, "align": _align, "align-corpus": _align_corpus}[case.split()[0]]
        with tempfile.TemporaryDirectory() as folder:
            found.append(job(meter, case, Path(folder)) | {"threads": torch.get_num_threads()})
    return found
