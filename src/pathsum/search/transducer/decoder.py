"""`TransducerDecoder` and its streams."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pathsum import kernels
from pathsum._core import checks
from pathsum._core.checks import IntsLike
from pathsum._core.durations import as_big_blanks, as_tdt_durations
from pathsum.kernels.transducer_search.layout import Network, SearchConfig
from pathsum.search.hypotheses import TimedHypothesis
from pathsum.search.transducer import networks
from pathsum.search.transducer.beams import HostBeams, Search
from pathsum.search.transducer.networks import Joiner, LinearJoiner, Predictor, StatelessPredictor
from pathsum.search.transducer.stepwise import StepwiseSearch, call_predictor
from pathsum.text.vocabulary import Vocabulary

MAX_BEAM_SIZE = 128
MAX_LABELS = 8
"""Of a node's labels, a beam tries at most so many."""
MAX_SYMBOLS = 100
MAX_ROWS = 1 << 16
"""Utterances times the beam's size."""
MAX_FRAMES = 2**31 - 2**8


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
        beam_size: 1 is greedy search.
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
        lm: Any = None,
        beam_size: int = 1,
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
        self.tokens = tokens
        if lm is not None:
            raise TypeError("lm is not supported")
        self._vocabulary: Vocabulary | None = None
        self._packed: tuple[object, Any] = None, None

    @property
    def is_fused(self) -> bool:
        """Whether the kernels run the predictor and the joiner themselves."""
        return networks.can_fuse(self.predictor, self.joiner)

    def decode(
        self, encoder_out: Tensor, lengths: IntsLike | None = None, boost: Any = None
    ) -> list[list[TimedHypothesis]]:
        """Search B×T×H frames. Each utterance gets up to `beam_size` hypotheses, best first."""
        checks.check_scores("encoder_out", encoder_out, (3,), "B×T×H")
        if not len(encoder_out):
            return []
        stream = self.open(len(encoder_out), boost)
        stream._feed("encoder_out", encoder_out, lengths)
        return stream.finish()

    def open(self, batch_size: int = 1, boost: Any = None) -> "TransducerStream":
        """Begin so many utterances, whose frames come in chunks. The weights must not change before they end."""
        if boost:
            raise TypeError("boost is not supported")
        return TransducerStream(self, checks.int_in_range("batch_size", batch_size, 1, MAX_ROWS // self.beam_size))

    def _config(self, columns: int) -> SearchConfig:
        vocabulary, blanks = columns - len(self.durations), 1 + len(self.big_blank_durations)
        if vocabulary <= blanks:
            raise ValueError(f"the joiner has {columns} columns, which leaves none for labels")
        if (blank := checks.blank_index(self.blank, vocabulary)) < blanks - 1:
            raise ValueError(f"blank is {blank}, which leaves no room below it for {blanks - 1} big blanks")
        labels = min(self.beam_size, MAX_LABELS, vocabulary - blanks)
        return SearchConfig(
            vocabulary, blank, self.big_blank_durations, self.durations, self.beam_size, labels,
            self.max_symbols_per_frame,
        )  # fmt: skip

    def _vocabulary_for(self, config: SearchConfig) -> Vocabulary | None:
        if self._vocabulary is None and self.tokens is not None:
            given, blank = self.tokens, config.blank
            self._vocabulary = (
                given if isinstance(given, Vocabulary) else Vocabulary.of("tokens", dict(enumerate(given)), blank, None)
            )
        return self._vocabulary

    def _fused_search(self, network: Network, config: SearchConfig, rows: int) -> Search:
        device = network.embedding.device
        if kernels.backend(device) == "gpu":
            search: Search = kernels.load("transducer_search", device).FusedSearch(network, config, rows)
            return search
        module = kernels.on_host("transducer_search.cpu_network")
        fingerprint, (known, packed) = module.fingerprint(network), self._packed
        if fingerprint != known:
            self._packed = fingerprint, (packed := module.PackedNetwork(network))
        return StepwiseSearch(packed.predict, packed.join, config, device)

    def _begin(self, frames: Tensor, batch: int) -> tuple[Search, HostBeams]:
        """`frames` is the first chunk that has any."""
        if self.is_fused and (frames.is_cuda or frames.is_cpu):
            network = networks.network_of(self.predictor, self.joiner)
            config = self._config(len(network.output.weight))
            start = config.blank if self.start_token is None else self.start_token
            _check_network(network, config, start, frames)
            return self._fused_search(network, config, batch * self.beam_size), HostBeams(batch, config, start)
        # The joiner's first answer tells its columns. Until then a blank that counts from the end is not known.
        token = max(self.blank, 0) if self.start_token is None else self.start_token
        output, _ = call_predictor(self.predictor, torch.tensor([token], device=frames.device), None)
        logits = self.joiner(frames[:1, 0], output)
        checks.check_scores("the joiner's result", logits, (2,), "N×V")
        config = self._config(logits.shape[1])
        beams = HostBeams(batch, config, config.blank if self.start_token is None else self.start_token)
        return StepwiseSearch(self.predictor, self.joiner, config, frames.device), beams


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

    def __init__(self, decoder: TransducerDecoder, batch_size: int) -> None:
        self.decoder, self.batch_size = decoder, batch_size
        self._started: tuple[Search, HostBeams] | None = None
        self._kind: tuple[int, torch.device] | None = None
        self._frames = np.zeros(batch_size, np.int64)
        self._why_closed = ""

    def advance(self, chunk: Tensor, lengths: IntsLike | None = None) -> list[list[TimedHypothesis]]:
        """Search B×T×H more frames, or `lengths` of them, and return the hypotheses so far."""
        self._feed("chunk", chunk, lengths)
        return self._results()

    def finish(self) -> list[list[TimedHypothesis]]:
        """End the utterances, and return their hypotheses, best first."""
        self._check_open()
        self._why_closed = "has finished"
        return self._results()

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
            search, beams = self._started = self._started or self.decoder._begin(chunk, batch)
            self.decoder._vocabulary_for(beams.config)
            self._kind, self._why_closed = (width, chunk.device), "was interrupted by an error"
            beams.advance(search, chunk, counts, chunk.device if chunk.is_cuda else torch.device("cpu"))
            self._frames, self._why_closed = self._frames + counts, ""

    def _results(self) -> list[list[TimedHypothesis]]:
        if self._started is None:
            nothing = Vocabulary(("",), 0, None) if self.decoder.tokens is not None else None
            return [[TimedHypothesis([], [], [], [], 0.0, nothing)] for _ in range(self.batch_size)]
        beams = self._started[1]
        return beams.results(beams.scores, self.decoder._vocabulary)
