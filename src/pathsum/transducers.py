"""Checking a transducer call, for the losses and for alignment alike."""

from collections.abc import Sequence

from torch import Tensor

from pathsum import kernels
from pathsum._core import checks, dispatch
from pathsum._core.checks import IntsLike, Ready, Transcripts
from pathsum.kernels.common.layout import NO_ARC
from pathsum.kernels.transducer.layout import Transducer, TransducerState

LONGEST_DURATION = 64
MAX_DURATIONS = 16
MAX_LISTED = 2**31 - 2**16


def as_durations(name: str, values: Sequence[int] | Tensor, least: int) -> tuple[int, ...]:
    if not hasattr(values, "__iter__"):
        raise TypeError(f"{name} must be a list of whole numbers, not {values!r}")
    durations = tuple(checks.as_int(f"{name}[{i}]", value) for i, value in enumerate(values))
    for i, duration in enumerate(durations):
        if not least <= duration <= LONGEST_DURATION:
            raise ValueError(f"{name}[{i}] is {duration}, but must be from {least} to {LONGEST_DURATION}")
        if duration in durations[:i]:
            raise ValueError(f"{name} holds {duration} twice")
    if len(durations) > MAX_DURATIONS:
        raise ValueError(f"{name} has {len(durations)} entries, but may have at most {MAX_DURATIONS}")
    return durations


def check_pair(names: tuple[str, str], by_frame: Tensor, by_position: Tensor, last: str | None) -> None:
    """Two inputs of a joiner. If their last axis has a name, they must agree in it."""
    checks.check_scores(names[0], by_frame, (3,), f"B×T×{last or 'H'}")
    checks.check_scores(names[1], by_position, (3,), f"B×(U+1)×{last or 'H'}")
    (batch, _, size), (others, nodes, other_size) = by_frame.shape, by_position.shape
    if batch != others or nodes == 0 or (last and size != other_size):
        shape = f"{batch}×(U+1)×{size if last else 'H'}"
        raise ValueError(f"{names[1]} must be {shape}, with U+1 at least 1, but has shape {tuple(by_position.shape)}")
    if by_frame.device != by_position.device:
        raise ValueError(f"{names[1]} is on {by_position.device}, but {names[0]} is on {by_frame.device}")


def lattice_like(by_frame: Tensor, nodes: int, columns: int) -> Tensor:
    """A stand-in for logits that never exist: their shape, type and device, in one element. `by_frame` is B×T×…."""
    batch, frames = by_frame.shape[:2]
    if batch * frames * nodes > MAX_LISTED:
        raise ValueError(f"the batch has {batch}×{frames}×{nodes} nodes, but may have at most 2**31 − 2**16")
    return by_frame.new_empty(()).expand(batch, frames, nodes, columns)


def pose(
    logits: Tensor, targets: IntsLike, logit_lengths: IntsLike, target_lengths: IntsLike,
    model: Transducer, validate: bool,
) -> tuple[Tensor, Ready, Transducer]:  # fmt: skip
    """Check shapes and types; return the logits within reach, the transcripts, and the model with its true blank."""
    checks.check_scores("logits", logits, (4,), "B×T×(U+1)×V")
    scores = dispatch.to_backend(logits)
    batch, _, nodes, columns = scores.shape
    if nodes == 0:
        raise ValueError(f"logits must be B×T×(U+1)×V, with U+1 at least 1, but has shape {tuple(scores.shape)}")
    if model.durations and columns <= len(model.durations):
        raise ValueError(
            f"logits has {columns} columns, which leaves no tokens beside {len(model.durations)} durations"
        )
    blank = checks.blank_index(model.blank, columns - len(model.durations))
    if blank < len(model.big_blanks):
        raise ValueError(f"blank is {blank}, which leaves no room below it for {len(model.big_blanks)} big blanks")
    given = Transcripts(
        checks.as_padded_targets(targets, batch),
        checks.as_lengths("logit_lengths", logit_lengths, batch),
        checks.as_lengths("target_lengths", target_lengths, batch),
        "logit_lengths",
    )
    return scores, given.on(scores.device, checks.may_sync(scores, validate)), Transducer(blank, *model[1:])


def explain(logits: Tensor, transcripts: Ready, scales: Tensor, model: Transducer) -> None:
    _, max_frames, nodes, columns = logits.shape
    blanks = range(model.blank - len(model.big_blanks), model.blank + 1)
    transcripts.explain(scales, max_frames, columns - len(model.durations), blanks, nodes - 1)


def state_without_arcs(lattice: Tensor, transcripts: Ready, model: Transducer, share: float) -> TransducerState:
    """A prepared state, in which only the nodes that are then listed and weighed get arcs."""
    state = TransducerState.allocate(lattice, len(model.steps))
    state.norms.zero_()
    state.arcs.fill_(NO_ARC)
    kernels.load("transducer", lattice.device).prepare(lattice, *transcripts[:3], state, model, share)
    return state


def weigh(logits: Tensor, transcripts: Ready, state: TransducerState, model: Transducer, share: float) -> None:
    """Check the transcripts if that is due, and fill the state's arcs with weights."""
    stages = kernels.load("transducer", logits.device)
    stages.prepare(logits, *transcripts[:3], state, model, share)
    explain(logits, transcripts, state.scales, model)
    stages.weigh(logits, transcripts.targets, state, model)
