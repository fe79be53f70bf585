"""Measures memory, scaling and start-up. Linux only, since it reads /proc.

python -m scripts.benchmarks.footprint [state] [temporary] [scaling] [startup] [long]
"""

import compileall
import gc
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

import optzero
from optzero.testing.problem import Run
from scripts.benchmarks.models import parameters
from scripts.benchmarks.rows import CLIPPED
from scripts.benchmarks.timing import Timed, medians


def resident(field: str = "VmRSS") -> int:
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


def state() -> None:
    for name in ("AdamW", "Adagrad", "RMSprop", "Rprop", "NAdam", "RAdam", "Adamax", "Adadelta"):
        params = parameters("500 tensors", "cpu")
        sizes = []
        for optimizer in (
            optzero.build(params, preset=name.lower()),
            getattr(torch.optim, name)(params),
        ):
            optimizer.step()
            sizes.append(sum(t.nbytes for own in optimizer.state.values() for t in own.values()))
        print(f"state of {name} over torch's: {sizes[0] / sizes[1]:.4f}")
    optimizer = optzero.build(params, preset="sgd")
    size = sum(t.nbytes for own in optimizer.state.values() for t in own.values())
    print(f"state of SGD, of which torch has none: {size / len(params):.0f} bytes a tensor")


def temporary() -> None:
    params = parameters("170M transformer", "cpu")
    size = sum(param.nbytes for param in params)
    for chain in (["Adam", "WeightDecay"], CLIPPED, ["Adam", {"ClipNorm": 1.0}]):
        for compiled in (False, True):
            config = {"chain": chain, "lr": 1e-3, "compile": compiled}
            optzero.build(parameters("8 tensors", "cpu"), config).step()  # Loads the compiler.
            optimizer = optzero.build(params, config)
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
            before = resident()
            optimizer.step()
            optimizer.step()
            share = (resident("VmHWM") - before) / size
            print(f"temporary memory of {chain}, compile={compiled}: {share:.1%} of the parameters")
            del optimizer
            gc.collect()


def scaling() -> None:
    for pair in (("transformer", "170M transformer"), ("500 tensors", "5,000 tensors")):
        models = {name: parameters(name, "cpu") for name in pair}
        steps = {name: optzero.build(p, preset="adamw").step for name, p in models.items()}
        for step in steps.values():
            step()
        times = medians({name: Timed(step) for name, step in steps.items()}, "cpu", 4)
        small, large = (times[name] / sum(p.numel() for p in models[name]) for name in pair)
        print(f"time per element, {pair[1]} over {pair[0]}: {large / small:.2f}")
    chains = {str(count): [{"ClipNorm": 1.0}] * count for count in (20, 200)}
    params = parameters("8 tensors", "cpu")
    steps = {name: optzero.build(params, chain=own, lr=1e-3).step for name, own in chains.items()}
    times = medians({name: Timed(step) for name, step in steps.items()}, "cpu", 2)
    print(f"time per node, 200 ClipNorms over 20: {times['200'] / times['20'] / 10:.2f}")


def _in_new_process(before: str, timed: str) -> float:
    code = (
        f"import time\n{before}\nt = time.perf_counter()\n{timed}\nprint(time.perf_counter() - t)"
    )
    return float(subprocess.check_output([sys.executable, "-c", code]))


def startup() -> None:
    compileall.compile_dir(optzero.__path__[0], quiet=1)  # As pip does when it installs a wheel.
    imports = [_in_new_process("import torch", "import optzero") for _ in range(5)]
    print(f"import optzero, beyond torch: {statistics.median(imports):.2f} s")
    params, times = parameters("8 tensors", "cpu"), {}
    torch.optim.Adam(params)  # The first optimizer of any kind makes torch import its compiler.
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
    for preset in optzero.presets:
        began = time.perf_counter()
        optzero.build(model, preset=preset)
        times[preset] = 1e3 * (time.perf_counter() - began)
    slowest = max(times, key=times.__getitem__)
    median = statistics.median(times.values())
    print(f"first build of a preset: median {median:.1f} ms, most {times[slowest]:.1f} ({slowest})")
    build = (
        "import optzero; from scripts.benchmarks.models import parameters\n"
        "optimizer = optzero.build(parameters('transformer', 'cpu'), preset='adamw')"
    )
    print(f"first compiled step: {_in_new_process(build, 'optimizer.step()'):.1f} s")


def long() -> None:
    hessian = {"lr": 0.1, "chain": [{"NewtonCG": {"maxiter": 2}}]}
    for name, config in {"adamw": {"preset": "adamw"}, "NewtonCG": hessian}.items():
        run = Run.of(optzero.Spec.load(config))
        sizes = []
        for _ in range(20):
            run.advance(1000, run.ordinary).losses.clear()
            sizes.append(resident())
        print(
            f"{name}: memory grew {(sizes[-1] - sizes[0]) / 2**20:.2f} MiB, steps 1,000 to 20,000"
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in (state, temporary, scaling, startup, long):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
