"""The command line of `optzero run`, on its way to Hydra."""

import os
import re
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from optzero.core.errors import ConfigError
from optzero.lab.hydra_app.choices import Choices
from optzero.lab.training.ranks import Ranks
from optzero.lab.training.record import Plan


@dataclass
class Command:
    """One call of `optzero run`."""

    arguments: list[str]
    """The arguments as the user typed them."""
    extra: list[str] = field(default_factory=list)
    choices: Choices = field(default_factory=Choices)
    folder: Path | None = None
    """Where the results go. Known once the config has passed its checks."""
    sweep: bool = False
    held: ExitStack = field(default_factory=ExitStack)
    """The lock on the folder, until the command ends."""

    @classmethod
    def parse(cls, argv: list[str]) -> "Command":
        """With `--resume DIR`, this is the command that made DIR, in the folder where it ran."""
        words = [w for a in argv for w in (a.split("=", 1) if a.startswith("--resume=") else [a])]
        if "--resume" not in words:
            return cls(words)
        at = words.index("--resume")
        if at + 1 == len(words):
            raise ConfigError("--resume needs the folder of a run or a sweep.")
        folder = Path(words[at + 1]).resolve()
        plan = Plan.load(folder)
        if os.path.isdir(plan.cwd):
            os.chdir(plan.cwd)
        quoted = str(folder).replace("'", "\\'")
        place = f"hydra.{'sweep' if plan.sweep else 'run'}.dir='{quoted}'"
        return cls([*plan.arguments, *words[:at], *words[at + 2 :]], [place])

    def for_hydra(self) -> list[str]:
        flags = [word for word in self.arguments if not _is_override(word)]
        overrides = [self.choices.translate(w) for w in self.arguments if _is_override(w)]
        keys = {override.partition("=")[0] for override in overrides}
        if "++task._target_" in keys and "task" not in keys:
            overrides.insert(0, "task=custom")  # Or the default task's settings would stay behind.
        if "sweep" in keys and "sweep=null" not in overrides and not _COMMANDS & set(flags):
            flags.append("--multirun")
        if not Ranks.from_environment().leads:
            overrides += ["hydra.run.dir=.", "hydra.output_subdir=null", "hydra/job_logging=none"]
            return [*overrides, *flags]
        # Hydra 1.3 takes its overrides only in one unbroken row.
        return [*overrides, *self.extra, *flags]


CURRENT: ContextVar[Command] = ContextVar("command")
"""The command under way, for the callback that Hydra builds from the config."""

_COMMANDS = {"-m", "--multirun", "-c", "--cfg", "-i", "--info"}


def _is_override(word: str) -> bool:
    return re.match(r"~|[^-].*=", word) is not None
