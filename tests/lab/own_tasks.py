"""Tasks as a user would write them, some with a fault built in."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn


class Regression(nn.Module):
    """Random batches and dropout, so that a resumed run must get its generators right.

    At the step `stop_at` it is interrupted or fails, but only while the file `trap` exists.
    """

    def __init__(self, stop_at=None, stop="interrupt", eval_sleep=0.0):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 1))
        self.stop_at, self.stop, self.eval_sleep = stop_at, stop, eval_sleep
        self.step = 0

    def batch(self, step):
        self.step = step
        if step == self.stop_at and Path("trap").exists() and self.stop != "kill":
            raise KeyboardInterrupt if self.stop == "interrupt" else RuntimeError("out of coffee")
        return (torch.randn(16, 3),)

    def forward(self, x):
        return (self.net(x) - x.sum(dim=1, keepdim=True)).square().mean()

    def evaluate(self):
        time.sleep(self.eval_sleep)
        return {"loss": self(torch.randn(64, 3))}

    def state_dict(self, *args, **kwargs):
        state = super().state_dict(*args, **kwargs)
        if self.step == self.stop_at and Path("trap").exists() and self.stop == "kill":
            state["bomb"] = KillsWhenPickled()
        return state


class KillsWhenPickled:
    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGKILL)


class Bowl(nn.Module):
    """x²/2 from x = 1: a step of plain gradient descent multiplies x by 1 - lr."""

    def __init__(self):
        super().__init__()
        self.x = nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self):
        return self.x**2 / 2

    def evaluate(self):
        return {"loss": self(), "nearness": -self.x.abs()}


class TwoFaced(torch.optim.SGD):
    """Like a schedule-free method, it holds other parameters for evaluation: 1 higher."""

    training = True

    def train(self, mode=True):
        with torch.no_grad():
            self.param_groups[0]["params"][0].add_(int(self.training) - int(mode))
        self.training = mode

    def eval(self):
        self.train(False)

    def step(self, closure):
        assert self.training
        return super().step(closure)
