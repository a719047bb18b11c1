"""Word errors of Parakeet TDT with the search's defaults, which were chosen on the speakers of TUNING alone."""

import os
from pathlib import Path

import torch

from benchmarks import ctc_clips
from benchmarks.ctc_errors import count_errors
from benchmarks.decoding import SHARED
from benchmarks.peers import transformers

CASES = ["Parakeet TDT"]
TUNING = ("533", "1998", "3005")
PARAKEET = "nvidia/parakeet-tdt-0.6b-v3"
FRAMES = Path(os.environ.get("PATHSUM_PARAKEET_FRAMES", Path.home() / ".cache/pathsum/parakeet-tdt-0.6b-v3.pt"))


@torch.no_grad()
def _frames(model, processor):
    """The encoder is run once, and its output is kept."""
    from pathsum.speech import read_audio

    if not FRAMES.exists():
        found = {}
        for path in sorted((SHARED / "speech" / "audio").glob("*.flac")):
            features = processor(read_audio(path, 16000), sampling_rate=16000, return_tensors="pt")
            encoded = model.get_audio_features(**features)
            found[path.stem] = encoded.pooler_output[0, : encoded.attention_mask.sum()].clone()
        FRAMES.parent.mkdir(parents=True, exist_ok=True)
        torch.save(found, FRAMES)
    return torch.load(FRAMES)


def rows(device, cases):
    if device.type != "cpu" or not transformers():
        return []
    from pathsum.integrations.parakeet import decoder_for

    model = transformers().ParakeetForTDT.from_pretrained(PARAKEET, dtype=torch.float32)
    frames = _frames(model, processor := transformers().AutoProcessor.from_pretrained(PARAKEET))
    tokens = processor.tokenizer.convert_ids_to_tokens(range(model.config.vocab_size))
    batch = torch.nn.utils.rnn.pad_sequence(list(frames.values()), batch_first=True), list(map(len, frames.values()))
    lists = [ctc_clips.boost_lists()[name]["list"] for name in frames]
    searches = {
        "": (None, None),
        ", trigram": (ctc_clips.language_model(), None),
        ", lists of 100": (None, lists),
        ", lists of 5,100": (None, [each + ctc_clips.distractors() for each in lists]),
    }
    found = []
    for title, size in [("greedy", 1), ("beam 4", 4), ("beam 16", 16)]:
        for suffix, (lm, boost) in searches.items():
            hypotheses = decoder_for(model, tokens=tokens, lm=lm, beam_size=size).decode(*batch, boost)
            errors = count_errors({name: each[0].text for name, each in zip(frames, hypotheses, strict=True)}, TUNING)
            found.append({"case": cases[0], "search": title + suffix, "errors": errors})
    return found
