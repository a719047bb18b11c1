"""Parakeet's encoder for inference, on the weights of transformers' modules.

Three quarters of transformers' time on a GPU goes to moving numbers about. Here the channels stay last throughout,
batch norms are folded into their convolutions, every matrix is aligned, and the relative positions are projected once.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pathsum.speech.models.base import Padded, attention_kernels

_ALIGNMENT = 8
"""Frames. With a multiple of it, every row of the attention's matrices starts on 16 bytes."""


def _pointwise(convolution: Any, values: Tensor) -> Tensor:
    return F.linear(values, convolution.weight.flatten(1), convolution.bias)


def _depthwise(values: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
    """For B×height×width×C."""
    return F.conv2d(values.permute(0, 3, 1, 2), weight, bias, groups=len(weight), **options).permute(0, 2, 3, 1)


class _Block(nn.Module):
    def __init__(self, layer: Any, positions: Tensor) -> None:
        """`positions` encodes the distances from some n down to −n."""
        super().__init__()
        self.layer, attention, conv, norm = layer, layer.self_attn, layer.conv.depthwise_conv, layer.conv.norm
        statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        weight, bias = nn.utils.fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
        self.filters, self.shifts = (nn.Buffer(each.detach(), persistent=False) for each in (weight[:, :, None], bias))
        keys = attention.relative_k_proj(positions).unflatten(1, (-1, attention.head_dim)) * attention.scaling
        self.position_keys = nn.Buffer(keys.transpose(0, 1).contiguous().detach(), persistent=False)

    def _attend(self, hidden: Tensor, padding: Tensor) -> Tensor:
        attention, (batch, frames, _) = self.layer.self_attn, hidden.shape
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        query, key, value = (each(hidden).unflatten(2, (-1, attention.head_dim)) for each in projections)
        # Column c is for the distance frames − 1 − c, so a stride of one less shifts each row into place.
        middle, width = self.position_keys.shape[1] // 2, 2 * frames
        assert frames <= middle, "a window is no longer than `max_frames`"
        keys = self.position_keys[:, middle - frames + 1 : middle + frames + 1]
        by_distance = (query + attention.bias_v).flatten(0, 1).transpose(0, 1).bmm(keys.mT)
        shape = batch, len(keys), frames, frames
        shifted = by_distance.as_strided(shape, (frames * width, batch * frames * width, width - 1, 1), frames - 1)
        bias = torch.add(shifted, padding, out=shifted.new_empty(shape))
        query, key, value = (each.transpose(1, 2) for each in (query + attention.bias_u, key, value))
        mixed = F.scaled_dot_product_attention(query, key, value, bias, enable_gqa=key.shape != query.shape)
        result: Tensor = attention.o_proj(mixed.transpose(1, 2).flatten(2))
        return result

    def _convolve(self, hidden: Tensor, mask: Tensor) -> Tensor:
        conv = self.layer.conv
        gated = F.glu(_pointwise(conv.pointwise_conv1, hidden)).mul_(mask)
        filtered = _depthwise(gated[:, None], self.filters, self.shifts, padding=(0, conv.padding))[:, 0]
        return _pointwise(conv.pointwise_conv2, conv.activation(filtered))

    def forward(self, hidden: Tensor, mask: Tensor, padding: Tensor) -> Any:
        layer = self.layer
        hidden = hidden.add(layer.feed_forward1(layer.norm_feed_forward1(hidden)), alpha=0.5)
        hidden += self._attend(layer.norm_self_att(hidden), padding)
        hidden += self._convolve(layer.norm_conv(hidden), mask)
        return layer.norm_out(hidden.add_(layer.feed_forward2(layer.norm_feed_forward2(hidden)), alpha=0.5))


class Conformer(nn.Module):
    """From normalised log-mel features to the encoder's last hidden state, for up to `max_frames` of the latter."""

    def __init__(self, encoder: Any, max_frames: int) -> None:
        super().__init__()
        self.subsampling, self.input_scale = encoder.subsampling, encoder.input_scale
        like = encoder.subsampling.linear.weight.new_empty(1, max_frames + _ALIGNMENT + 1, 0)
        positions = encoder.encode_positions(like)[0]
        self.blocks = nn.ModuleList(_Block(layer, positions) for layer in encoder.layers)

    def _subsample(self, values: Tensor, lengths: list[int]) -> Padded:
        """From mels to fewer frames. The first convolution has one channel, and is a product with its patches."""
        first, activation, *rest = self.subsampling.layers
        size, stride, reach = self.subsampling.kernel_size, self.subsampling.stride, self.subsampling.padding

        def shortened(lengths: list[int]) -> list[int]:
            return [(length + 2 * reach - size) // stride + 1 for length in lengths]

        patches = F.pad(values, [reach] * 4).unfold(1, size, stride).unfold(2, size, stride).flatten(3)
        # A patch ends with a 1 for the bias, and then zeros. Those of padding are all zeros, and so are their channels.
        spare, lengths = -(size * size + 1) % _ALIGNMENT, shortened(lengths)
        patches = F.pad(F.pad(patches, (0, 1), value=1), (0, spare)) * Padded(patches, lengths).mask()[..., None, None]
        weight = F.pad(torch.cat([first.weight.flatten(1), first.bias[:, None]], 1), (0, spare))
        hidden = activation(F.linear(patches, weight))
        for depthwise, pointwise in zip(rest[::3], rest[1::3], strict=True):
            hidden = _depthwise(hidden, depthwise.weight, depthwise.bias, stride=stride, padding=reach)
            hidden, lengths = activation(_pointwise(pointwise, hidden)), shortened(lengths)
            hidden *= Padded(hidden, lengths).mask()[..., None, None]
        return Padded(self.subsampling.linear(hidden.mT.flatten(2)), lengths)

    def forward(self, features: Tensor, lengths: list[int]) -> Padded:
        hidden, lengths = self._subsample(features, lengths)
        hidden = F.pad(hidden * self.input_scale, (0, 0, 0, -hidden.shape[1] % _ALIGNMENT))
        is_live = Padded(hidden, lengths).mask()
        mask, padding = is_live[..., None].to(hidden.dtype), is_live[:, None, None].to(hidden.dtype).log()
        with attention_kernels():
            for block in self.blocks:
                hidden = block(hidden, mask, padding)
        return Padded(hidden[:, : max(lengths)], lengths)
