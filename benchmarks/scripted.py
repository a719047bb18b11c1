"""A Parakeet that emits labels as a trained one does, without its weights: the frames say which labels, and when.

Random weights would emit only blanks, or labels without end, and their flat scores would give a beam nothing to do.
Here each token has a code of ±1. A frame holds its label's code, and the predictor subtracts that of the last label.
"""

import torch

LABELS_A_FRAME = 0.3
FAMILY, DIFFERENCE = 4, 0.05
"""So many tokens have codes that differ from a common one in this share of places. They are a beam's rivals."""
SCALE, BLANK_LOGIT, OFFSET = 24.0, 16.0, 3.0
DURATION_FEATURES = 8


@torch.no_grad()
def set_weights(model):
    """Return the tokens' codes."""
    tokens, size, lstm, head = (
        model.config.vocab_size,
        model.config.decoder_hidden_size,
        model.decoder.lstm,
        model.joint.head,
    )
    codes = torch.randn(tokens // FAMILY + 1, size).sign().repeat_interleave(FAMILY, 0)[:tokens]
    codes *= (torch.rand(tokens, size) - DIFFERENCE).sign()
    codes[:, -DURATION_FEATURES:] = codes[model.config.blank_token_id] = 0
    model.decoder.embedding.weight.copy_(codes)
    for weight_ih, weight_hh, bias_ih, bias_hh in lstm.all_weights:  # Each layer passes its input on, and forgets.
        weight_hh.normal_(0, 0.005), bias_hh.zero_()
        weight_ih.normal_(0, 0.005)[2 * size : 3 * size] += 3 * torch.eye(size)
        bias_ih.copy_(torch.tensor([4.0, -4, 0, 4]).repeat_interleave(size))
    model.decoder.decoder_projector.weight.copy_(-1.3 * torch.eye(size))
    head.weight[:tokens] = SCALE / size * codes
    head.weight[tokens:] = torch.eye(size)[-DURATION_FEATURES:][: len(head.weight) - tokens]
    head.bias.copy_(-OFFSET * head.weight.sum(1))
    head.bias[model.config.blank_token_id] = BLANK_LOGIT
    return codes


def frames_for(codes, batch, count):
    """A label also shows, more faintly, in the frame before its own. A frame's duration leads to the next label."""
    has_label = torch.rand(batch, count) < LABELS_A_FRAME
    labels = codes[torch.randint(4, len(codes) - 1, (batch, count))] * has_label[..., None]
    frames = labels * torch.empty(batch, count, 1).uniform_(0.8, 1.1) + OFFSET + torch.randn_like(labels)
    frames += labels.roll(-1, 1) * torch.empty(batch, count, 1).uniform_(0.3, 0.7) * ~has_label[..., None]
    distance = torch.full((batch, count), 4)
    for ahead in (3, 2, 1):
        distance[has_label.roll(-ahead, 1)] = ahead
    misses = (torch.arange(DURATION_FEATURES) - distance[..., None]).abs()
    frames[..., -DURATION_FEATURES:] = OFFSET + 3 - 1.3 * misses + 0.3 * torch.randn(misses.shape)
    return frames
