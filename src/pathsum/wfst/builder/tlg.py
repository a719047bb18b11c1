"""From an n-gram model to a decoding graph: T ∘ min(det(L ∘ G))."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pathsum._core.errors import needs_extra
from pathsum.kernels.wfst.layout import ILABEL
from pathsum.text.ngram import NgramLM
from pathsum.text.vocabulary import Vocabulary, folded, is_marker
from pathsum.wfst.builder import grammar, lexicon, topology, unknown
from pathsum.wfst.fst import ConstFst, Fst
from pathsum.wfst.graph import Graph
from pathsum.wfst.io import openfst

with needs_extra("graph"):
    import kaldifst

UNKNOWN_WORD = "<unk>"
ACOUSTIC_SCALE = 2.0
"""A CTC model knows some of the language itself, so the language model gets the usual half weight."""
ADDED_COST = 12.0
"""Of a word that the user adds: about that of a rare word in a model of ordinary speech."""
_WEIGHT_STEP = 2.0**-12
"""Determinising and minimising round weights to this, so that states can merge."""


class Built(NamedTuple):
    graph: Graph
    left_out: list[str]
    """The language model's words that have no spelling."""


def _compose_lg(spelling: Fst, model: Fst, folder: Path) -> Fst:
    path, loaded = folder / "passed.fst", []
    for fst, side in [(spelling, "olabel"), (model, "ilabel")]:
        with path.open("wb") as file:
            openfst.write(file, fst)
        loaded.append(kaldifst.StdVectorFst.read(str(path)))
        kaldifst.arcsort(loaded[-1], side)
    both = kaldifst.compose(*loaded)
    del loaded
    kaldifst.determinize_star(both, _WEIGHT_STEP)
    kaldifst.minimize_encoded(both, _WEIGHT_STEP)
    both.write(str(path))
    with path.open("rb") as written:
        return openfst.read(written)


def _match_case(words: list[str], pieces: tuple[str, ...]) -> tuple[str, ...]:
    text = "".join(words)
    return tuple(map(str.lower if text.islower() else str.upper if text.isupper() else str, pieces))


def build(
    path: Path,
    vocabulary: Vocabulary,
    spell: lexicon.Spell,
    *,
    unknown_cost: float,
    added: Sequence[str],
    encoding: str | None,
) -> Built:
    """`unknown_cost` is what a word outside the model costs beside its spelling. inf forbids such words."""
    for word in added:
        if set(word) & set(" \t\r\n") or not lexicon.trimmed(spell(word), vocabulary.separator):
            raise ValueError(f"the word to add, {word!r}, must be one word that the lexicon or the tokens can spell")
    is_open = unknown_cost < math.inf and bool(vocabulary.ordinary)
    lm = NgramLM(path, encoding=encoding)
    if (total := lm.num_ngrams) > grammar.MAX_NGRAMS:
        raise ValueError(f"{path}: has {total:,} n-grams, but a graph takes at most {grammar.MAX_NGRAMS:,}: prune it")
    specials = lm.words[lm.bos_id], lm.words[lm.eos_id]
    listed = [w for w in lm.words if w not in specials and w.casefold() not in (UNKNOWN_WORD, "[unk]", "<eps>")]
    spellings = {word: lexicon.trimmed(spell(word), vocabulary.separator) for word in (*listed, *added)}
    if not (kept := [word for word in listed if spellings[word]]):
        example = next((f", such as {word[:40]!r}," for word in listed if not is_marker(word)), "")
        raise ValueError(f"{path}: none of its words{example} can be spelled with these tokens")
    known = set(map(folded, kept))
    new = list({folded(word): word for word in added if folded(word) not in known}.values())
    words = ["<eps>", *kept, *new, *[UNKNOWN_WORD] * is_open]
    entries = [(word, spelling) for word, text in enumerate(kept + new, 1) for spelling in spellings[text]]
    spelling = lexicon.to_fst(entries, vocabulary, len(words) - 1 if is_open else None, len(words))
    model = grammar.to_fst(lm, kept, [ADDED_COST] * len(new) + [unknown_cost] * is_open)
    with tempfile.TemporaryDirectory(prefix="pathsum-") as name:
        fst = _compose_lg(spelling, model, Path(name))
    if not len(fst.finals):
        raise ValueError(f"{path}: no sentence of the words that can be spelled is possible")
    fst.arcs[fst.arcs[:, ILABEL] > lexicon.unknown_label(vocabulary), ILABEL] = 0
    if is_open:
        fst = unknown.with_spelling(fst, vocabulary, [spelling for _, spelling in entries])
    alphabet = lexicon.alphabet(vocabulary, _match_case(kept, vocabulary.pieces))
    fst = topology.with_ctc(fst, alphabet.columns, vocabulary.blank)
    graph = Graph(ConstFst.from_fst(fst), alphabet, dict(enumerate(words)), ACOUSTIC_SCALE)
    return Built(graph, [word for word in listed if not spellings[word]])
