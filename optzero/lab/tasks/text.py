"""Next-character prediction with a small transformer."""

import codecs
from pathlib import Path

import torch
from hydra.utils import to_absolute_path
from pydantic import PositiveInt, validate_call
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention


class Block(nn.Module):
    """Causal self-attention, then an MLP, each behind a layer norm."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)  # type: ignore[no-any-return]


class Text(nn.Module):
    """Trains on the first nine tenths of a text, and is scored on the rest in nats a character.

    With no `path`, the text is the documentation topics that ship with Python.
    """

    tokens: Tensor
    held_windows: Tensor

    @validate_call
    def __init__(
        self,
        *,
        path: str | None = None,
        encoding: str | None = None,
        layers: PositiveInt = 2,
        width: PositiveInt = 96,
        heads: PositiveInt = 4,
        context: PositiveInt = 64,
        batch_size: PositiveInt = 20,
        eval_windows: PositiveInt = 128,
    ) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"width ({width}) must be a multiple of heads ({heads}).")
        text = _python_topics() if path is None else _read(Path(to_absolute_path(path)), encoding)
        if len(text) < 10 * (context + 1):
            raise ValueError(
                f"The text has {len(text)} characters, and a context of {context} needs "
                f"{10 * (context + 1)}. Use a longer text or a smaller task.context."
            )
        code_points = torch.frombuffer(bytearray(text, "utf-32-le"), dtype=torch.int32)
        alphabet, tokens = code_points.unique(return_inverse=True)
        kept, held = tokens.tensor_split([len(tokens) - len(tokens) // 10])
        windows = held.unfold(0, context + 1, context)
        spread = torch.linspace(0, len(windows) - 1, min(eval_windows, len(windows))).round()
        self.register_buffer("tokens", kept, persistent=False)
        self.register_buffer("held_windows", windows[spread.long()], persistent=False)
        self.context = context
        self.batch_size = batch_size

        self.embedding = nn.Embedding(len(alphabet), width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, len(alphabet), bias=False)
        for table in (self.embedding, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def batch(self, step: int) -> tuple[Tensor]:
        windows = self.tokens.unfold(0, self.context + 1, 1)
        return (windows[torch.randint(len(windows), (self.batch_size,))],)

    def forward(self, windows: Tensor) -> Tensor:
        return cross_entropy(self.predict(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())

    def predict(self, tokens: Tensor) -> Tensor:
        """The logits of the character that follows each of `tokens`."""
        positions = self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        logits: Tensor = self.head(self.norm(self.blocks(self.embedding(tokens) + positions)))
        return logits

    def evaluate(self) -> dict[str, float]:
        total = sum(float(self(part)) * len(part) for part in self.held_windows.split(32))
        return {"loss": total / len(self.held_windows)}


def _python_topics() -> str:
    from pydoc_data.topics import topics

    # Some pages are listed under two names, and would land on both sides of the split.
    return "\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))


def _read(path: Path, encoding: str | None) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}. Check task.path.") from error
    if encoding is None:
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        encoding = "utf-16" if utf16 else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not {error.encoding} text (see byte {error.start}). "
            "Name its encoding, as in task.encoding=latin-1."
        ) from error
