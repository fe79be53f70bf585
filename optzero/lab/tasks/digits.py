"""Handwritten digits, as scikit-learn ships them."""

import torch
from pydantic import NonNegativeInt, PositiveInt, validate_call
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from optzero.core.errors import optional_import


class Digits(nn.Module):
    """An MLP on 1,797 images of 8x8 pixels, a fifth of which are held out.

    A `batch_size` of `None` trains on all the images at every step.
    """

    pixels: Tensor
    labels: Tensor
    held_pixels: Tensor
    held_labels: Tensor

    @validate_call
    def __init__(
        self,
        *,
        width: PositiveInt = 64,
        hidden_layers: NonNegativeInt = 2,
        batch_size: PositiveInt | None = 128,
    ) -> None:
        super().__init__()
        images, digits = optional_import("sklearn.datasets", extra="lab").load_digits(
            return_X_y=True
        )
        pixels = torch.tensor(images, dtype=torch.float32) / 8 - 1
        labels = torch.tensor(digits, dtype=torch.int64)
        # The split has its own seed, so that every run is scored on the same images.
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        held, kept = order.tensor_split([len(order) // 5])
        if batch_size is not None and batch_size > len(kept):
            raise ValueError(
                f"batch_size is {batch_size}, but there are {len(kept)} training images. "
                "Use task.batch_size=null to train on all of them at once."
            )
        self.register_buffer("pixels", pixels[kept], persistent=False)
        self.register_buffer("labels", labels[kept], persistent=False)
        self.register_buffer("held_pixels", pixels[held], persistent=False)
        self.register_buffer("held_labels", labels[held], persistent=False)
        self.batch_size = batch_size

        self.body = nn.Sequential()
        features = pixels.shape[1]
        for _ in range(hidden_layers):
            self.body.extend([nn.Linear(features, width), nn.GELU()])
            features = width
        self.head = nn.Linear(features, 10)

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        if self.batch_size is None:
            return self.pixels, self.labels
        chosen = torch.randperm(len(self.labels))[: self.batch_size]
        return self.pixels[chosen], self.labels[chosen]

    def forward(self, pixels: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(self.head(self.body(pixels)), labels)

    def evaluate(self) -> dict[str, Tensor]:
        logits = self.head(self.body(self.held_pixels))
        return {
            "loss": cross_entropy(logits, self.held_labels),
            "accuracy": (logits.argmax(dim=1) == self.held_labels).float().mean(),
        }
