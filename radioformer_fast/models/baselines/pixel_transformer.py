"""Pixel Transformer (Tulsiani and Gupta, 2021). Each pixel attends to the readings independently, without buildings."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from radioformer_fast.models.radioformer import MAP_SIZE, encode_sinusoidal

from .image_baseline import INITIAL_GRAY, build_reading_mask

LAYER_COUNT = 4
HEAD_DIM = 64
QUERY_CHUNK_SIZE = 4096  # pixels per decoder call
TRAINING_QUERY_COUNT = 1024  # pixels per map in a training step


class QueryBlock(nn.Module):
    """A transformer decoder layer without self-attention."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, head_count, batch_first=True)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.ReLU(), nn.Linear(3 * width, width)
        )

    def forward(self, queries: Tensor, memory: Tensor, padding_mask: Tensor) -> Tensor:
        """queries: (B, n, width), as is the result. memory: (B, K, width). padding_mask: (B, K) bool."""
        attended, _ = self.attention(self.norm(queries), memory, memory, padding_mask, need_weights=False)
        queries = queries + attended
        return queries + self.mlp(queries)


class PixelTransformer(nn.Module):
    """Predicts the mean gray level, which minimizes RMSE, instead of the original's distribution over bins."""

    def __init__(self, width: int = 512) -> None:
        super().__init__()
        self.width = width
        head_count = max(width // HEAD_DIM, 1)
        self.position_embedding = nn.Linear(width, width)
        self.value_embedding = nn.Linear(width // 2, width)
        self.encoder = nn.ModuleList(
            nn.TransformerEncoderLayer(width, head_count, 4 * width, dropout=0, batch_first=True, norm_first=True)
            for _ in range(LAYER_COUNT)
        )
        self.decoder = nn.ModuleList(QueryBlock(width, head_count) for _ in range(LAYER_COUNT))
        self.encoder_norm = nn.LayerNorm(width)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 1)
        nn.init.normal_(self.head.weight, std=0.1 / width)
        nn.init.constant_(self.head.bias, INITIAL_GRAY)

    def forward(self, buildings: Tensor, points: Tensor, values: Tensor, lengths: Tensor | None = None) -> Tensor:
        """The arguments and the result are those of `RadioFormer.forward`. Only the shape of `buildings` is used."""
        _, height, width = buildings.shape
        rows = torch.arange(height, device=values.device)
        cols = torch.arange(width, device=values.device)
        pixel_chunks = torch.cartesian_prod(rows, cols).split(QUERY_CHUNK_SIZE)
        memory, padding_mask = self.encode_readings(points, values, lengths)
        gray = torch.cat([self.decode_queries(pixels[None], memory, padding_mask) for pixels in pixel_chunks], 1)
        return gray.view(buildings.shape)

    def training_loss(self, buildings: Tensor, points: Tensor, values: Tensor, gray: Tensor) -> Tensor:
        """Returns the mean squared error against `gray`, (B, MAP_SIZE, MAP_SIZE), at random pixels."""
        rows, cols = torch.randint(MAP_SIZE, (2, TRAINING_QUERY_COUNT), device=gray.device)
        memory, padding_mask = self.encode_readings(points, values, None)
        prediction = self.decode_queries(torch.stack([rows, cols], 1)[None], memory, padding_mask)
        return F.mse_loss(prediction, gray[:, rows, cols])

    def encode_readings(self, points: Tensor, values: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the encoded readings, (B, K, width), and their padding mask, (B, K) bool."""
        padding_mask = ~build_reading_mask(values, lengths)
        position_tokens = self.position_embedding(self._encode_sinusoidal(points))
        value_tokens = self.value_embedding(self._encode_sinusoidal(values[..., None] * MAP_SIZE))
        tokens = (position_tokens + value_tokens).masked_fill(padding_mask[..., None], 0)
        for layer in self.encoder:
            tokens = layer(tokens, src_key_padding_mask=padding_mask)
        return self.encoder_norm(tokens), padding_mask

    def decode_queries(self, pixels: Tensor, memory: Tensor, padding_mask: Tensor) -> Tensor:
        """Returns gray (B, n) at `pixels`, (1, n, 2). `memory` and `padding_mask` come from `encode_readings`."""
        queries = self.position_embedding(self._encode_sinusoidal(pixels)).expand(len(memory), -1, -1)
        for block in self.decoder:
            queries = block(queries, memory, padding_mask)
        return self.head(self.norm(queries))[..., 0].float()

    def _encode_sinusoidal(self, coordinates: Tensor) -> Tensor:
        """(B, n, d) -> (B, n, d * width / 2)."""
        return encode_sinusoidal(coordinates.flatten(0, 1), self.width).unflatten(0, coordinates.shape[:2])
