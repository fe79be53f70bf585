"""Spares each run the seconds that importing torch takes. This app has no steps to observe."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

sys.modules["optzero.lab.tuning.observer"] = SimpleNamespace(observing=lambda *_: nullcontext())
