"""`TransducerDecoder`: its options, and the choice of a way to run its networks."""

import functools
import weakref
from collections.abc import Sequence, Sized
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from pathsum import kernels
from pathsum._core import checks
from pathsum._core.checks import IntsLike
from pathsum._core.durations import as_big_blanks, as_tdt_durations
from pathsum.kernels.transducer_search.layout import Network, SearchConfig
from pathsum.search.fusion import LanguageModel, ShallowFusion
from pathsum.search.hypotheses import TimedHypothesis
from pathsum.search.phrases import Boost
from pathsum.search.transducer import networks
from pathsum.search.transducer.beams import HostBeams, Search, kernels_device
from pathsum.search.transducer.networks import Joiner, LinearJoiner, Predictor, StatelessPredictor
from pathsum.search.transducer.stepwise import StepwiseSearch, call_predictor
from pathsum.search.transducer.stream import TransducerStream
from pathsum.text.vocabulary import Vocabulary

MAX_BEAM_SIZE = 128
LABELS = 8
"""A beam, or shallow fusion, chooses among so many of a node's likeliest labels."""
MAX_SYMBOLS = 100
MAX_ROWS = 1 << 16
"""Utterances times the beam's size."""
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
        unknown_penalty: float = 1.5,
        boost_weight: float = 1.5,
        max_symbols_per_frame: int = 10,
        start_token: int | None = None,
    ) -> None:
        for name, given in (("predictor", predictor), ("joiner", joiner)):
            if not callable(given):
                raise TypeError(f"{name} must be a module or a function, not {type(given).__name__}")
        loss: Any = joiner
        if _is_our_loss(loss):
            blank = loss.blank if blank is None else blank
            durations = loss.durations if durations is None else durations
            big_blank_durations = loss.big_blank_durations if big_blank_durations is None else big_blank_durations
            joiner = LinearJoiner(loss.linear, loss.activation)
        if blank is None:
            raise TypeError("blank must be given, unless the joiner is a JointRNNTLoss")
        self.predictor = StatelessPredictor(predictor) if isinstance(predictor, torch.nn.Embedding) else predictor
        self.joiner: Any = getattr(joiner, "logits", joiner)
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
        self._fusion = None if lm is None else self._new_fusion("lm", lm)

    def _as_vocabulary(self, tokens: Sequence[str] | Vocabulary) -> Vocabulary:
        """Blanks that follow the last label need no names."""
        blank = self._config(len(self.joiner.linear.weight), False).blank if self.is_fused else self.blank
        if isinstance(tokens, list | tuple) and 0 < blank - len(tokens) <= len(self.big_blank_durations):
            tokens = [*tokens, *[""] * (blank - len(tokens))]
        return Vocabulary.from_tokens(tokens, blank)

    def _new_fusion(self, name: str, lm: LanguageModel | None) -> ShallowFusion:
        if self.vocabulary is None:
            raise ValueError(f"{name} needs the decoder's `tokens`")
        return ShallowFusion(self.vocabulary, lm, None, **self._weights)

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
        stream.feed(encoder_out, lengths)
        return stream.finish()

    def open(self, batch_size: int = 1, boost: Boost | None = None) -> TransducerStream:
        """Begin so many utterances, whose frames come in chunks. The weights must not change before they end."""
        batch_size = checks.int_in_range("batch_size", batch_size, 1, MAX_ROWS // self.beam_size)
        if self._fusion is None and boost is not None and (not isinstance(boost, Sized) or len(boost)):
            self._fusion = self._new_fusion("boost", None)
        beams = HostBeams(batch_size, self.beam_size, self.vocabulary, self._fusion, boost)
        return TransducerStream(beams, functools.partial(self._begin, beams))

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
            return cast(Search, kernels.load("transducer_search", device).FusedSearch(network, config, rows))
        module = kernels.on_host("transducer_search.cpu_network")
        fingerprint, (known, packed) = module.fingerprint(network), _PACKED.get(self.joiner.linear, (None, None))
        if fingerprint != known:
            _PACKED[self.joiner.linear] = fingerprint, (packed := module.PackedNetwork(network))
        return cast(Search, module.FusedSearch(packed, config, rows))

    def _begin(self, beams: HostBeams, frames: Tensor) -> Search:
        """`frames` is the first chunk that has any."""
        if self.is_fused and (frames.is_cuda or frames.is_cpu):
            network = networks.network_of(self.predictor, self.joiner)
            config = self._config(len(network.output.weight), bool(beams.tables))
            _check_network(network, config, self._start(config.blank), frames)
            search = self._fused_search(network, config, len(frames) * self.beam_size)
        else:
            # The joiner's first answer tells its columns. Until then a blank that counts from the end is not known.
            token = torch.tensor([self._start(max(self.blank, 0))], device=frames.device)
            logits = self.joiner(frames[:1, 0], call_predictor(self.predictor, token, None)[0])
            checks.check_scores("the joiner's result", logits, (2,), "N×V")
            config = self._config(logits.shape[1], bool(beams.tables))
            search = StepwiseSearch(self.predictor, self.joiner, config, frames.device)
        if (known := self.vocabulary) and (len(known.names) < config.vocabulary or known.blank != config.blank):
            raise ValueError(
                f"tokens has {len(known.names)} names with the blank at {known.blank}, "
                f"but the joiner has {config.vocabulary} tokens with the blank at {config.blank}"
            )
        beams.begin(config, self._start(config.blank), kernels_device(frames))
        return search

    def _start(self, blank: int) -> int:
        return blank if self.start_token is None else self.start_token


def _check_network(network: Network, config: SearchConfig, start: int, frames: Tensor) -> None:
    (embeddings, _), (_, width) = network.embedding.shape, network.output.weight.shape
    last_label = config.vocabulary - 1 - (config.blanks if config.blank == config.vocabulary - 1 else 0)
    if (last := max(last_label, start)) >= embeddings:
        raise ValueError(f"the predictor has {embeddings} embeddings, but may be given the token {last}")
    if frames.shape[2] != width:
        raise ValueError(f"the frames have {frames.shape[2]} features, but the joiner takes {width}")
    if frames.device != network.embedding.device:
        raise ValueError(f"the frames are on {frames.device}, but the joiner is on {network.embedding.device}")
