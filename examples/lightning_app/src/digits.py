"""scikit-learn's handwritten digits, of which a fifth is held out."""

import torch
from lightning import LightningDataModule
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset, random_split


class DigitsData(LightningDataModule):
    def __init__(self, batch_size: int) -> None:
        super().__init__()
        self.batch_size = batch_size
        images, labels = map(torch.tensor, load_digits(return_X_y=True))
        digits = TensorDataset(images.float() / 16, labels)
        same_split = torch.Generator().manual_seed(0)
        self.training, self.validation = random_split(digits, [0.8, 0.2], same_split)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.training, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.validation, len(self.validation))
