"""Every internal name of Hydra and OmegaConf that optzero uses, why, and what if it is missing.

Each is imported when it is first used, so `import optzero` needs none, and a missing one breaks
only the feature named here.
"""

from argparse import ArgumentParser
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any


def parse_overrides(words: Iterable[str]) -> list[Any]:
    """Hydra's `Override` for each word, so that optzero's commands take what Hydra does.

    Hydra has no public parser. Without this one, overrides on a command line and sweeps raise
    ImportError.
    """
    from hydra.core.override_parser.overrides_parser import OverridesParser

    return OverridesParser.create(_config_loader()).parse_overrides(list(words))


def interpolate(text: str, reference: Callable[[str], Any], resolver: Callable[..., Any]) -> Any:
    """Evaluates a text by OmegaConf's grammar, with `reference(key)` and `resolver(name, *args)`.

    The public way would run any resolver of the process, without bounds. If these names are
    missing, a file with `${...}` raises ImportError, unless it comes through Hydra or OmegaConf.
    """
    from omegaconf.grammar_visitor import GrammarVisitor

    class Visitor(GrammarVisitor):
        def visitConfigKey(self, ctx: Any) -> str:  # Before 2.4, `${a.${i}}` takes no integer.
            nested = ctx.interpolation()
            return str(self.visitInterpolation(nested)) if nested else super().visitConfigKey(ctx)

    return Visitor(
        lambda key, _: reference(getattr(key, "raw", key)),  # From 2.4 on, a key is an object.
        lambda name, args, args_str: resolver(name, *args),
        memo=None,
    ).visit(_parse_tree(text))


def sweep_job_config(sweep: Any, overrides: list[str]) -> Any:
    """The config that a launcher would compose for one job, so that it can be checked beforehand.

    Without it, a sweep of `optzero run` raises AttributeError before any job starts.
    """
    return _config_loader().load_sweep_config(sweep, overrides)


def full_key(container: Any) -> str:
    """Where a `DictConfig` sits in its root. Without it, errors give paths from the container."""
    key = getattr(container, "_get_full_key", None)
    return str(key(None)) if key else ""


@contextmanager
def lazy_help_allowed() -> Iterator[None]:
    """From Python 3.14 on, argparse checks each help text, and one of Hydra 1.3's is no string.

    Where argparse has no such check, this does nothing.
    """
    parser: Any = ArgumentParser
    parser._check_help = lambda *_: None  # It hides the method of a base class.
    try:
        yield
    finally:
        del parser._check_help


@cache
def after_each_job(hook: Callable[[Any], None]) -> None:
    """From now on, calls `hook` with each job's `JobReturn`, before the config's callbacks.

    Hydra takes callbacks only from the config, so this wraps the method that calls them. Without
    it, `optzero.record` raises ImportError.
    """
    from hydra._internal.callbacks import Callbacks

    notify = Callbacks.on_job_end

    def on_job_end(self: Any, config: Any, job_return: Any, **more: Any) -> None:
        hook(job_return)
        notify(self, config=config, job_return=job_return, **more)

    Callbacks.on_job_end = on_job_end  # type: ignore[method-assign]


def job_error(job_return: Any) -> BaseException | None:
    """What a job raised. The public `return_value` prints before it raises.

    Without this name, `optzero.record` cannot close its record.
    """
    value = job_return._return_value
    return value if isinstance(value, BaseException) else None


@lru_cache(maxsize=256)
def _parse_tree(text: str) -> Any:
    from omegaconf.grammar_parser import parse

    return parse(text)


def _config_loader() -> Any:
    """The running app's config loader, which expands `glob(*)`. None outside an app."""
    from hydra.core.global_hydra import GlobalHydra

    app = GlobalHydra.instance()
    return app.config_loader() if app.is_initialized() else None
