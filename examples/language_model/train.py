"""An ordinary Hydra app: a small transformer learns the next character of Python's manual.

    python train.py
    python train.py +optzero/keep@optimizer=soap

Only the call of `optzero.record` knows of optzero, and only `optzero report` needs it.
"""

from pydoc_data.topics import topics

import hydra
import torch
from omegaconf import DictConfig
from torch import Tensor, nn

import optzero


class LanguageModel(nn.Module):
    def __init__(self, characters: int, context: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(characters, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, characters)

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each character of the windows from those before it."""
        x = self.embedding(windows[:, :-1]) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(self.norm(x)).mT, windows[:, 1:])


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> float:
    torch.manual_seed(cfg.seed)
    text = "\n".join(dict.fromkeys(topics.values()))
    alphabet, tokens = torch.tensor(list(map(ord, text))).unique(return_inverse=True)
    windows = tokens.unfold(0, cfg.context + 1, cfg.context)
    held_out = torch.arange(len(windows)) % 50 == 0
    training, validation = windows[~held_out], windows[held_out]

    model = LanguageModel(len(alphabet), cfg.context, cfg.width)
    optimizer = hydra.utils.instantiate(cfg.optimizer, model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 1, 2 * (1 - step / cfg.steps))
    )

    @torch.no_grad()
    def validate(step: int) -> float:
        loss = model(validation).item()
        print(f"step {step}: validation loss {loss:.3f}")
        optzero.record(step, loss, metric="loss")
        return loss

    loss = validate(0)
    for step in range(1, cfg.steps + 1):
        optimizer.zero_grad()
        model(training[torch.randint(len(training), (cfg.batch_size,))]).backward()
        optimizer.step()
        scheduler.step()
        if step % 25 == 0 or step == cfg.steps:
            loss = validate(step)
    return loss


if __name__ == "__main__":
    main()
