"""Every private name of torch that optzero uses, why, and what happens when it is missing."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx

Compiled = Callable[[list[Tensor]], Sequence[Tensor]]
"""A compiled graph. It may empty the list of its arguments."""


def _find(module: str, name: str) -> Any:
    try:
        return getattr(import_module(module), name, None)
    except ImportError:
        return None


def _copy_one_by_one(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


copy_all: Callable[[Sequence[Tensor], Sequence[Tensor]], Any] = (
    _find("torch", "_foreach_copy_") or _copy_one_by_one
)
"""Copies many tensors in one call. Without torch's own, it is a slower loop."""


def _norms_one_by_one(tensors: Sequence[Tensor], order: int, dtype: torch.dtype) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


norm_all: Callable[..., Sequence[Tensor]] = _find("torch", "_foreach_norm") or _norms_one_by_one
"""The norms of many tensors in one call. Without torch's own, it is a slower loop."""

write_count: Callable[[Tensor], int] = (
    attrgetter("_version") if hasattr(Tensor, "_version") else lambda _: 0
)
"""How often a tensor has been written to, which shows an edit without reading the values.

Without it, edits in place go unnoticed: of a step count by the host, of a gradient by a closure
that runs no backward pass, and of its input by a faulty node.
"""


def local_shard(dtensor: Any) -> Tensor:
    """A DTensor's own shard. The public `to_local`, used without it, makes a new view each time."""
    shard: Tensor | None = getattr(dtensor, "_local_tensor", None)
    return dtensor.to_local() if shard is None else shard


def with_local_shard(like: Any, shard: Tensor) -> Any:
    """A DTensor laid out as `like`, around this very shard.

    The public `from_local`, used without it, would move a shard that is offloaded to the CPU.
    """
    spec = getattr(like, "_spec", None)
    if spec is None:
        layout = {"shape": like.shape, "stride": like.stride()}
        return type(like).from_local(shard, like.device_mesh, like.placements, **layout)
    return type(like)(shard, spec, requires_grad=False)


def is_flattened_by_fsdp(param: Tensor) -> bool:
    """Whether FSDP1 has made a parameter a flat shard. Without these marks, that goes unnoticed."""
    return any(getattr(param, mark, False) for mark in ("_is_flat_param", "_fsdp_flattened"))


never_traced: Callable[[Any], Any] = (
    _find("torch._compile", "_disable_dynamo") or torch.compiler.disable
)
"""Keeps torch.compile out of a function. The public decorator adds a second to the import."""

_GLOBAL_STEP_HOOKS = [
    _find("torch.optim.optimizer", f"_global_optimizer_{when}_hooks") for when in ("pre", "post")
]


def step_is_watched(optimizer: Any) -> bool:
    """Whether a hook or the profiler needs torch's wrapper around `step`.

    The wrapper costs a quarter of a small model's step. If a name is missing, it is always used.
    """
    try:
        return bool(
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _GLOBAL_STEP_HOOKS != [{}, {}]
            or torch.autograd.profiler._is_profiler_enabled
        )
    except AttributeError:
        return True


def load_hooks(optimizer: torch.optim.Optimizer, when: str) -> Iterable[Callable[..., Any]]:
    """The "pre" or "post" hooks of `load_state_dict`, which optzero replaces and so must call.

    If they are missing, loading raises AttributeError: skipping a hook could load wrong values.
    """
    return list(getattr(optimizer, f"_optimizer_load_state_dict_{when}_hooks").values())


def trace(function: Callable[..., Any], samples: Sequence[Tensor]) -> fx.GraphModule:
    """The function as a graph of symbolic sizes. Raises if torch cannot, and nodes run eagerly."""
    from torch.fx.experimental.proxy_tensor import make_fx

    graph: fx.GraphModule = make_fx(function, tracing_mode="symbolic")(*samples)
    return graph


@contextmanager
def _faster_loops(halves: bool) -> Iterator[None]:
    """Mends four slow spots of Inductor's CPU loops. Without that, the results are the same.

    It makes a vector of consecutive indices one entry at a time, and reads a float's bits likewise.
    And if a loop has `halves` (16-bit values), it takes half a register of them, which is stored
    under a mask for which the next load has to wait. Under AVX2 it loads integers by way of the
    stack, with the same wait.
    """
    from torch._inductor.codegen import cpp
    from torch._inductor.virtualized import V

    kernel, formulas = (getattr(cpp, name, object) for name in ("CppVecKernel", "CppVecOverrides"))
    own_arange: Any = getattr(kernel, "arange", None)
    own_load: Any = getattr(kernel, "_get_vec_load_line", None)
    as_cpp: Any = getattr(cpp, "cexpr_index", None)

    def arange(self: Any, first: Any, stride: Any) -> Any:
        return V.ops.add(own_arange(self, V.ops.constant(0, first.dtype), stride), first)

    def to_dtype_bitcast(vector: Any, dtype: torch.dtype, src_dtype: torch.dtype) -> str:
        return f"c10::bit_cast<{V.kernel._get_vec_type(dtype)}>({vector})"

    def get_loop_body_lowp_fp(_body: Any) -> tuple[torch.dtype, bool]:
        return torch.bfloat16, True  # True: it computes in float32.

    def _get_vec_load_line(self: Any, var: str, index: Any, dtype: Any, mask: Any = None) -> Any:
        whole = mask is None and not self.tail_size and str(self.vec_isa).startswith("avx2")
        if whole and as_cpp and dtype in (torch.int8, torch.int32):
            vector, start = self._get_vec_type(dtype), f"{var} + {as_cpp(index)}"
            bits = self.tiling_factor * dtype.itemsize * 8
            if bits % 256 == 0:
                return f"{vector}::loadu({start})"
            if bits in (64, 128):
                part = f"_mm_loadu_si{bits}(reinterpret_cast<const __m128i*>({start}))"
                return f"{vector}(_mm256_castsi128_si256({part}))"
        return own_load(self, var, index, dtype, mask)

    changes: list[tuple[Any, Any]] = [(kernel, arange), (kernel, _get_vec_load_line)]
    changes.append((formulas, staticmethod(to_dtype_bitcast)))
    with ExitStack() as undo:
        for owner, new in changes + [(cpp, get_loop_body_lowp_fp)] * halves:
            if old := vars(owner).get(new.__name__):
                undo.callback(setattr, owner, new.__name__, old)
                setattr(owner, new.__name__, new)
        yield


def compile_graph(graph: fx.GraphModule, narrow: bool, scratch: list[Tensor]) -> Compiled:
    """Hands a traced graph to Inductor. Raises if torch cannot, and nodes run eagerly.

    `torch.compile` would check guards at every call, and compile again for new sizes and values.
    A `narrow` graph, on 16 bits or fewer, is bound by its arithmetic, so a CPU may fuse products
    with sums, as a GPU does. The kernel is called once, on `scratch`.
    """
    from torch._functorch.config import patch
    from torch._guards import TracingContext, tracing
    from torch._inductor import compile as inductor

    fakes = [node.meta["val"] for node in graph.graph.nodes if node.op == "placeholder"]
    # Older versions log a traceback when they try to key this cache by such a graph.
    cache = nullcontext() if torch.__version__ >= "2.13" else patch(enable_autograd_cache=False)
    # The checks of sizes keep a kernel inside its arguments' memory, and from torch 2.14 on they
    # also bind the symbolic sizes.
    options: dict[str, Any] = {"size_asserts": True}
    if narrow:
        options["cpp.enable_floating_point_contract_flag"] = "fast"
        # Rounding reuses each value often. Unless that has a name, lowering repeats its whole
        # formula at each use, and takes minutes. The named values are then fused into one loop.
        options |= {"realize_reads_threshold": 0, "max_fusion_size": 1000}
        options["cpp.max_horizontal_fusion_size"] = 1000
    halves = min(fake.dtype.itemsize for fake in fakes if fake.dtype != torch.bool) == 2
    with tracing(TracingContext(fakes[0].fake_mode)), cache, _faster_loops(halves):
        run = inductor(graph, fakes, options)
    return _without_wrappers(run, scratch) or (lambda tensors: run(*tensors))


def _without_wrappers(run: Callable[..., Any], scratch: list[Tensor]) -> Compiled | None:
    """Inductor's own function inside `run`, if the wrappers around it only pass tensors through.

    They serve autograd and Dynamo, and take as long as a small kernel. With None, they stay.
    """
    graph_class, seen = _find("torch._inductor.output_code", "CompiledFxGraph"), []
    if graph_class is None:
        return None
    call = graph_class.__call__

    def noted(graph: Any, inputs: list[Any]) -> Any:
        given, results = list(map(id, inputs)), call(graph, inputs)
        seen.append((getattr(graph, "current_callable", None), given, list(map(id, results))))
        return results

    graph_class.__call__ = noted
    try:
        results = run(*scratch)
    finally:
        graph_class.__call__ = call
    passed = (list(map(id, scratch)), list(map(id, results)))
    return seen[0][0] if len(seen) == 1 and seen[0][1:] == passed else None
