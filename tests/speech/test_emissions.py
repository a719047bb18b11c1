"""Another model's scores, as people save them."""

import os
import random

import numpy as np
import pytest
import torch

from tests.utterances import FRAME_SECONDS, LETTERS, hearing

speech = pytest.importorskip("pathsum.speech", exc_type=ImportError)
safetensors = pytest.importorskip("safetensors.torch")

SCORES = hearing("GOOD DAY")
ARRAY = SCORES.numpy()


def written(folder, kind, content):
    path = folder / f"scores.{kind}"
    if kind == "npz":
        np.savez_compressed(path, **content)
    elif kind == "npy":
        np.save(path, content)
    else:
        (torch.save if kind == "pt" else safetensors.save_file)(content, path)
    return path


def times(path):
    scores = speech.models.emissions.read(path, "talk")
    found = speech.align_emissions(scores, "Good day", LETTERS, FRAME_SECONDS, refine_edges=False)
    return [(word.start, word.end, round(word.score, 2)) for word in found.words]


GOOD = {
    "big-endian": ("npy", ARRAY.astype(">f8")),
    "by column": ("npy", np.asfortranarray(ARRAY)),
    "batch first": ("npy", ARRAY[None]),
    "time first": ("npy", ARRAY[:, None]),
    "probabilities": ("npy", np.exp(ARRAY).astype(np.float16)),
    "log10": ("npy", ARRAY / np.log(10)),
    "log2": ("npy", (ARRAY / np.log(2)).astype(np.float16)),
    "logits whose best is 0": ("npy", ARRAY - ARRAY.max(1, keepdims=True)),
    "positive logits": ("npy", ARRAY + 20),
    "alone": ("npz", {"any": ARRAY}),
    "named": ("npz", {"other": ARRAY[::-1], "talk": ARRAY}),
    "bfloat16": ("safetensors", {"other": SCORES.flip(0), "talk": SCORES.bfloat16()}),
}
BAD = {
    "holds costs": ("npy", -ARRAY),
    "negate them": ("npy", -ARRAY / np.log(10)),
    "so transpose it": ("npy", ARRAY.T),
    "must be frames × tokens": ("npy", np.stack([ARRAY, ARRAY])),
    "holds no plain array": ("npy", np.array({"talk": ARRAY})),
    "none is named 'talk'": ("npz", {"a": ARRAY, "b": ARRAY}),
    "floating-point numbers, not torch.int64": ("safetensors", {"talk": SCORES.long()}),
    "a pickle such as .pt": ("pt", SCORES),
}


@pytest.mark.parametrize("form", GOOD)
def test_each_form_gives_the_same_words(tmp_path, form):
    assert times(written(tmp_path, *GOOD[form])) == [(0.2, 0.4, 1), (0.5, 0.64, 1)]


@pytest.mark.parametrize("message", BAD)
def test_other_content_is_refused(tmp_path, message):
    with pytest.raises(ValueError, match=message):
        times(written(tmp_path, *BAD[message]))


def test_a_pipe_is_refused_unopened(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="is a pipe"):
        times(tmp_path / "pipe")


@pytest.mark.parametrize("form", ["batch first", "alone", "bfloat16"])
def test_damage_gives_an_error_that_names_the_file(tmp_path, form):
    original, chance, refusals = written(tmp_path, *GOOD[form]).read_bytes(), random.Random(0), []
    for trial in range(300):
        data = bytearray(original[: -9 if trial == 0 else None])
        data[chance.randrange(-100, 100)] = chance.randrange(256)
        (path := tmp_path / str(trial)).write_bytes(data)
        try:
            speech.models.emissions.read(path, "talk")
        except ValueError as error:
            refusals.append(str(error).startswith(f"{path}: "))
    assert all(refusals)
    assert len(refusals) > 50


@pytest.mark.parametrize("base", [10, 2])
def test_real_scores_in_another_base_give_the_same_words(align_scores, emissions, texts, base):
    for name in list(texts)[::8]:
        natural, other = (align_scores(emissions[name] / scale, texts[name]).words for scale in (1, np.log(base)))
        assert [(w.start, w.end) for w in other] == [(w.start, w.end) for w in natural]
        assert [w.score for w in other] == pytest.approx([w.score for w in natural], abs=1e-5)


@pytest.mark.parametrize(
    ("scores", "tokens", "column", "blanks"),
    [
        (torch.cat([torch.full((44, 1), -30.0), SCORES.roll(-1, 1)], 1), ["<pad>", *LETTERS[1:]], 29, [29, -1, "29"]),
        (torch.cat([SCORES, torch.full((44, 1), -30.0)], 1), ["<s>", *LETTERS[1:], "<pad>"], 0, [0, "<s>"]),
    ],
    ids=["after the last token", "fairseq's"],
)
def test_a_pad_that_is_not_the_blank_is_not_taken_for_it(scores, tokens, column, blanks):
    with pytest.raises(ValueError, match=f"give the blank's token or column, as in --blank {column}"):
        speech.align_emissions(scores, "Good day", tokens, FRAME_SECONDS)
    for blank in blanks:
        found = speech.align_emissions(scores, "Good day", tokens, FRAME_SECONDS, blank=blank, refine_edges=False)
        assert [(word.start, word.end, word.confidence) for word in found.words] == [(0.2, 0.4, 1), (0.5, 0.64, 1)]
