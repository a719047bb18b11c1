"""`TransducerDecoder` and its streams."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pathsum import kernels
from pathsum._core import checks
from pathsum._core.checks import IntsLike
from pathsum._core.durations import as_big_blanks, as_tdt_durations
from pathsum.kernels.transducer_search.layout import Network, SearchConfig
from pathsum.search.fusion import LanguageModel, Prepared, ShallowFusion
from pathsum.search.hypotheses import TimedHypothesis
from pathsum.search.phrases import Boost, phrase_lists
from pathsum.search.transducer import networks
from pathsum.search.transducer.beams import HostBeams, Search
from pathsum.search.transducer.networks import Joiner, LinearJoiner, Predictor, StatelessPredictor
from pathsum.search.transducer.stepwise import StepwiseSearch, call_predictor
from pathsum.text.vocabulary import Vocabulary

MAX_BEAM_SIZE = 128
LABELS = 8
"""A beam, or shallow fusion, chooses among so many of a node's likeliest labels."""
MAX_SYMBOLS = 100
MAX_ROWS = 1 << 16
"""Utterances times the beam's size."""
MAX_FRAMES = 2**31 - 2**8
_CPU = torch.device("cpu")
_PACKED = weakref.WeakKeyDictionary[torch.nn.Module, tuple[object, Any]]()
"""By a joiner's layer: the CPU's copy of the network that it was last part of, and that network's fingerprint."""


def _is_our_loss(joiner: Any) -> bool:
    """`JointRNNTLoss`, or a subclass that keeps its `logits`. It lies a layer above, and so cannot be imported."""
    return getattr(getattr(type(joiner), "logits", None), "__module__", None) == "pathsum.nn"


class TransducerDecoder:
    """Greedy or beam search for RNN-T, multi-blank and TDT.

    Args:
        predictor: an `LSTMPredictor`, a `StatelessPredictor`, an `Embedding` of the last token, or any function from N
            tokens and their state, at first None, to N×H outputs and the new state.
        joiner: a `JointRNNTLoss`, a `LinearJoiner`, or any function from N frames and N such outputs to N×V logits.
        blank, durations, big_blank_durations: as in the losses. A `JointRNNTLoss` brings its own.
        tokens: the name of each column, which gives the results their text and words.
        lm: an `NgramLM` over words or tokens, or its file. It needs `tokens`, as `boost` does.
        beam_size: 1 is greedy search.
        lm_weight, word_bonus, unknown_penalty, boost_weight: as in `CTCDecoder`, with defaults that suit transducers.
        max_symbols_per_frame: the last label that a frame allows also moves on to the next frame.
        start_token: what the predictor sees first, by default the blank.

    >>> from pathsum.nn import JointRNNTLoss
    >>> joiner = JointRNNTLoss(3, 3, blank=0, bias=False, activation=None)
    >>> joiner.linear.weight.data = torch.eye(3)
    >>> predictor = torch.nn.Embedding.from_pretrained(torch.diag(torch.tensor([0.0, -9, -9])))  # No repeats.
    >>> decoder = TransducerDecoder(predictor, joiner, tokens=["<blank>", "▁h", "i"], beam_size=2)
    >>> best = decoder.decode(torch.tensor([[[0.0, 5, 0], [5, 0, 0], [0, -5, 5]]]))[0][0]
    >>> best.text, best.frames
    ('hi', [0, 2])
    """

    def __init__(
        self,
        predictor: Predictor | torch.nn.Embedding,
        joiner: Joiner | torch.nn.Module,
        *,
        blank: int | None = None,
        durations: Sequence[int] | None = None,
        big_blank_durations: Sequence[int] | None = None,
        tokens: Sequence[str] | Vocabulary | None = None,
        lm: LanguageModel | None = None,
        beam_size: int = 1,
        lm_weight: float = 0.1,
        word_bonus: float = 0.5,
        unknown_penalty: float = 0.1,
        boost_weight: float = 1.0,
        max_symbols_per_frame: int = 10,
        start_token: int | None = None,
    ) -> None:
        for name, given in (("predictor", predictor), ("joiner", joiner)):
            if not callable(given):
                raise TypeError(f"{name} must be a module or a function, not {type(given).__name__}")
        if _is_our_loss(loss := joiner):
            blank = loss.blank if blank is None else blank
            durations = loss.durations if durations is None else durations
            big_blank_durations = loss.big_blank_durations if big_blank_durations is None else big_blank_durations
            joiner = LinearJoiner(loss.linear, loss.activation)
        if blank is None:
            raise TypeError("blank must be given, unless the joiner is a JointRNNTLoss")
        self.predictor = StatelessPredictor(predictor) if isinstance(predictor, torch.nn.Embedding) else predictor
        self.joiner = getattr(joiner, "logits", joiner)
        self.blank = checks.as_int("blank", blank)
        self.durations = () if durations is None else as_tdt_durations(durations)
        self.big_blank_durations = () if big_blank_durations is None else as_big_blanks(big_blank_durations)
        if self.durations and self.big_blank_durations:
            raise ValueError("a transducer has durations or big_blank_durations, not both")
        self.beam_size = checks.int_in_range("beam_size", beam_size, 1, MAX_BEAM_SIZE)
        self.max_symbols_per_frame = checks.int_in_range("max_symbols_per_frame", max_symbols_per_frame, 1, MAX_SYMBOLS)
        self.start_token = None if start_token is None else checks.int_in_range("start_token", start_token, 0)
        self.vocabulary = None if tokens is None else self._as_vocabulary(tokens)
        self._weights = {
            "lm_weight": checks.as_float("lm_weight", lm_weight),
            "word_bonus": checks.as_float("word_bonus", word_bonus, -np.inf),
            "unknown_penalty": checks.as_float("unknown_penalty", unknown_penalty),
            "boost_weight": checks.as_float("boost_weight", boost_weight),
        }
        self._fusion = None if lm is None else ShallowFusion(self._vocabulary_for("lm"), lm, **self._weights)

    def _as_vocabulary(self, tokens: Sequence[str] | Vocabulary) -> Vocabulary:
        """Blanks that follow the last label need no names."""
        blank = self._config(len(self.joiner.linear.weight), False).blank if self.is_fused else self.blank
        if isinstance(tokens, list | tuple) and 0 < blank - len(tokens) <= len(self.big_blank_durations):
            tokens = [*tokens, *[""] * (blank - len(tokens))]
        return Vocabulary.from_tokens(tokens, blank)

    def _vocabulary_for(self, name: str) -> Vocabulary:
        if self.vocabulary is None:
            raise ValueError(f"{name} needs the decoder's `tokens`")
        return self.vocabulary

    @property
    def is_fused(self) -> bool:
        """Whether the kernels run the predictor and the joiner themselves."""
        return networks.can_fuse(self.predictor, self.joiner)

    def decode(
        self, encoder_out: Tensor, lengths: IntsLike | None = None, boost: Boost | None = None
    ) -> list[list[TimedHypothesis]]:
        """Search B×T×H frames. Each utterance gets up to `beam_size` hypotheses, best first."""
        checks.check_scores("encoder_out", encoder_out, (3,), "B×T×H")
        if not len(encoder_out):
            return []
        stream = self.open(len(encoder_out), boost)
        stream._feed("encoder_out", encoder_out, lengths)
        return stream.finish()

    def steps(self, encoder_out: Tensor, lengths: IntsLike | None = None) -> list[list[tuple[int, int]]]:
        """The best path of each utterance, blanks included: each step's token, and the frames that it advances."""
        checks.check_scores("encoder_out", encoder_out, (3,), "B×T×H")
        if not len(encoder_out):
            return []
        stream = self.open(len(encoder_out))
        stream._feed("encoder_out", encoder_out, lengths)
        return stream._started[1].best_steps() if stream._started else [[] for _ in encoder_out]

    def open(self, batch_size: int = 1, boost: Boost | None = None) -> "TransducerStream":
        """Begin so many utterances, whose frames come in chunks. The weights must not change before they end."""
        batch_size = checks.int_in_range("batch_size", batch_size, 1, MAX_ROWS // self.beam_size)
        return TransducerStream(self, batch_size, boost)

    def _prepare_fusion(self, boost: Boost | None, batch: int, device: torch.device) -> Prepared | None:
        if self._fusion is None:
            if boost is None or not phrase_lists(boost, batch)[0]:
                return None
            self._fusion = ShallowFusion(self._vocabulary_for("boost"), **self._weights)
        prepared = self._fusion.prepare(boost, batch, device)
        return prepared if prepared.tables.mode else None

    def _config(self, columns: int, has_fusion: bool) -> SearchConfig:
        vocabulary, blanks = columns - len(self.durations), 1 + len(self.big_blank_durations)
        if vocabulary <= blanks:
            raise ValueError(f"the joiner has {columns} columns, which leaves none for labels")
        if (blank := checks.blank_index(self.blank, vocabulary)) < blanks - 1:
            raise ValueError(f"blank is {blank}, which leaves no room below it for {blanks - 1} big blanks")
        labels = min(LABELS, vocabulary - blanks) if has_fusion or self.beam_size > 1 else 1
        return SearchConfig(
            vocabulary, blank, self.big_blank_durations, self.durations, self.beam_size, labels,
            self.max_symbols_per_frame,
        )  # fmt: skip

    def _fused_search(self, network: Network, config: SearchConfig, rows: int) -> Search:
        device = network.embedding.device
        if kernels.backend(device) == "gpu":
            search: Search = kernels.load("transducer_search", device).FusedSearch(network, config, rows)
            return search
        module = kernels.on_host("transducer_search.cpu_network")
        fingerprint, (known, packed) = module.fingerprint(network), _PACKED.get(self.joiner.linear, (None, None))
        if fingerprint != known:
            _PACKED[self.joiner.linear] = fingerprint, (packed := module.PackedNetwork(network))
        return StepwiseSearch(packed.predict, packed.join, config, device)

    def _begin(self, frames: Tensor, boost: Boost | None) -> tuple[Search, HostBeams]:
        """`frames` is the first chunk that has any."""
        fusion = self._prepare_fusion(boost, len(frames), _kernels_device(frames))
        if self.is_fused and (frames.is_cuda or frames.is_cpu):
            network = networks.network_of(self.predictor, self.joiner)
            config = self._config(len(network.output.weight), bool(fusion))
            _check_network(network, config, self._start(config.blank), frames)
            search = self._fused_search(network, config, len(frames) * self.beam_size)
        else:
            # The joiner's first answer tells its columns. Until then a blank that counts from the end is not known.
            token = torch.tensor([self._start(max(self.blank, 0))], device=frames.device)
            logits = self.joiner(frames[:1, 0], call_predictor(self.predictor, token, None)[0])
            checks.check_scores("the joiner's result", logits, (2,), "N×V")
            config = self._config(logits.shape[1], bool(fusion))
            search = StepwiseSearch(self.predictor, self.joiner, config, frames.device)
        if (known := self.vocabulary) and (len(known.names) < config.vocabulary or known.blank != config.blank):
            raise ValueError(
                f"tokens has {len(known.names)} names with the blank at {known.blank}, "
                f"but the joiner has {config.vocabulary} tokens with the blank at {config.blank}"
            )
        return search, HostBeams(len(frames), config, self._start(config.blank), fusion)

    def _start(self, blank: int) -> int:
        return blank if self.start_token is None else self.start_token


def _kernels_device(frames: Tensor) -> torch.device:
    return frames.device if frames.is_cuda else _CPU


def _rereadable(boost: Any) -> Any:
    """The phrases as they are now. An iterator would give them only once."""
    if isinstance(boost, Mapping):
        return dict(boost)
    if isinstance(boost, str | bytes) or not isinstance(boost, Iterable):
        return boost
    entries = tuple(boost)
    return entries if entries and isinstance(entries[0], str) else tuple(map(_rereadable, entries))


def _check_network(network: Network, config: SearchConfig, start: int, frames: Tensor) -> None:
    (embeddings, _), (_, width) = network.embedding.shape, network.output.weight.shape
    last_label = config.vocabulary - 1 - (config.blanks if config.blank == config.vocabulary - 1 else 0)
    if (last := max(last_label, start)) >= embeddings:
        raise ValueError(f"the predictor has {embeddings} embeddings, but may be given the token {last}")
    if frames.shape[2] != width:
        raise ValueError(f"the frames have {frames.shape[2]} features, but the joiner takes {width}")
    if frames.device != network.embedding.device:
        raise ValueError(f"the frames are on {frames.device}, but the joiner is on {network.embedding.device}")


class TransducerStream:
    """Utterances whose frames come in chunks. It ends with what `decode` gives for all the frames at once."""

    def __init__(self, decoder: TransducerDecoder, batch_size: int, boost: Boost | None) -> None:
        self.decoder, self.batch_size, self._boost = decoder, batch_size, _rereadable(boost)
        self._started: tuple[Search, HostBeams] | None = None
        self._kind: tuple[int, torch.device] | None = None
        self._frames = np.zeros(batch_size, np.int64)
        self._why_closed = ""

    def advance(self, chunk: Tensor, lengths: IntsLike | None = None) -> list[list[TimedHypothesis]]:
        """Search B×T×H more frames, or `lengths` of them, and return the hypotheses so far."""
        self._feed("chunk", chunk, lengths)
        return self._results(has_ended=False)

    def finish(self) -> list[list[TimedHypothesis]]:
        """End the utterances, and return their hypotheses, best first."""
        self._check_open()
        self._why_closed = "has finished"
        return self._results(has_ended=True)

    def _check_open(self) -> None:
        if self._why_closed:
            raise RuntimeError(f"the stream {self._why_closed}: open a new one")

    @torch.no_grad()
    def _feed(self, name: str, chunk: Tensor, lengths: IntsLike | None) -> None:
        self._check_open()
        checks.check_scores(name, chunk, (3,), "B×T×H")
        batch, frames, width = chunk.shape
        if batch != self.batch_size:
            raise ValueError(f"{name} has {batch} utterances, but the stream has {self.batch_size}")
        if self._kind not in (None, (width, chunk.device)):
            raise ValueError(f"{name} has {width} features on {chunk.device}, unlike the chunks before it")
        counts = (
            np.full(batch, frames) if lengths is None else checks.lengths_on_host("lengths", lengths, batch, frames)
        )
        if (self._frames + counts).max() > MAX_FRAMES:
            raise ValueError(f"an utterance may have at most {MAX_FRAMES:,} frames")
        if counts.any():
            search, beams = self._started = self._started or self.decoder._begin(chunk, self._boost)
            self._kind, self._why_closed = (width, chunk.device), "was interrupted by an error"
            beams.advance(search, chunk, counts, _kernels_device(chunk))
            self._frames, self._why_closed = self._frames + counts, ""

    def _results(self, has_ended: bool) -> list[list[TimedHypothesis]]:
        if self._started is not None:
            return self._started[1].results(self.decoder.vocabulary, has_ended)
        # Without a frame there are no networks to ask, and only the end of the sentence has a score.
        config = SearchConfig(2, 0, (), (), 1, 1, 1)
        beams = HostBeams(self.batch_size, config, 0, self.decoder._prepare_fusion(self._boost, self.batch_size, _CPU))
        beams.score_ends()
        return beams.results(self.decoder.vocabulary, has_ended)
