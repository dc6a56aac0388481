"""The twin of networks/transformer.py."""

from torch import nn
from torch.nn import functional

from trainmark.networks.native.parts import EPSILON, ChannelsFirst, InputShape, Layers, Tensor


class AttentionBlock(nn.Module):
    def __init__(self, layers: Layers, width: int, heads: int) -> None:
        super().__init__()
        inner, self.heads = width // heads * heads, heads
        self.first_norm = nn.LayerNorm(width, EPSILON)
        layers.stream()  # Keras's attention layer takes a seed that it does not use
        self.query, self.key, self.value = (layers.dense(width, inner) for _ in range(3))
        self.joined = layers.dense(inner, width)
        self.second_norm = nn.LayerNorm(width, EPSILON)
        self.widened, self.narrowed = layers.dense(width, 4 * width), layers.dense(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.first_norm(x)
        parts = (layer(normed) for layer in (self.query, self.key, self.value))
        by_head = [part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts]
        attended = functional.scaled_dot_product_attention(*by_head)
        x = x + self.joined(attended.transpose(1, 2).flatten(2))
        return x + self.narrowed(functional.gelu(self.widened(self.second_norm(x))))


class Encoder(nn.Module):
    def __init__(self, *parts: nn.Module) -> None:
        super().__init__()
        self.embed, self.positions, self.blocks, self.norm, self.head = parts

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x)
        x = x.flatten(2).transpose(1, 2) if x.ndim == 4 else x
        return self.head(self.norm(self.blocks(x + self.positions.weight)).mean(1))


def build(
    input_shape: InputShape,
    classes: int,
    width: int = 128,
    depth: int = 4,
    heads: int = 4,
    patch: int = 4,
    vocabulary: int = 1000,
) -> nn.Module:
    layers, length = Layers(), input_shape[0]
    if len(input_shape) == 1:
        embed = layers.embedding(vocabulary, width)
    elif len(input_shape) == 2:
        embed = layers.dense(input_shape[1], width)
    else:
        patches = layers.conv(input_shape[2], width, patch, stride=patch)
        embed = nn.Sequential(ChannelsFirst(), patches)
        length = (input_shape[0] // patch) * (input_shape[1] // patch)
    positions = layers.embedding(length, width)
    blocks = nn.Sequential(*(AttentionBlock(layers, width, heads) for _ in range(depth)))
    norm = nn.LayerNorm(width, EPSILON)
    return Encoder(embed, positions, blocks, norm, layers.dense(width, classes))
