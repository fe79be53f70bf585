"""Counts what one rank holds and sends in a step under FSDP2. Nothing here is timed.

python -m scripts.benchmarks.sharding [layers] [llama]
"""

import json
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import optzero
from scripts.benchmarks.ledger import Ledger, pretended, shard, state_bytes

PRESETS = [
    "adamw",
    "prodigy",
    "muon",
    "soap",
    "shampoo",
    "kl_shampoo",
    "psgd_kron",
    "galore",
    "kl_soap",
    "soap_muon",
]


class Counts(NamedTuple):
    """In bytes, but for the collectives."""

    shard: int
    state: int
    temporaries: int
    collectives: int
    traffic: int


def build(model: nn.Module, preset: str) -> Any:
    return optzero.build(model, preset=preset, compile=False)


def count(model: Any, optimizer: Any, steps: int = 2) -> Counts:
    """The most of some steps after the first, in which the state goes to its owners."""
    found = []
    for _ in range(1 + steps):
        with Ledger() as ledger:
            optimizer.step()
        own = sum(param.to_local().nbytes for param in model.parameters())
        sent = [collective.nbytes for collective in ledger.collectives]
        found.append((own, state_bytes(optimizer), ledger.peak, len(sent), sum(sent)))
    return Counts(*map(max, zip(*found[1:], strict=True)))


def equal_layers(count: int = 24, width: int = 512) -> nn.Module:
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(count)))


def llama_8b() -> nn.Module:
    width, inner, keys, vocabulary = 4096, 14336, 1024, 128256
    sizes = [(width, out) for out in (width, keys, keys, width, inner, inner)] + [(inner, width)]
    layers: list[nn.Module] = [nn.Embedding(vocabulary, width)]
    for _ in range(32):
        layers += [nn.Linear(*size, bias=False) for size in sizes]
        layers += [nn.RMSNorm(width), nn.RMSNorm(width)]
    return nn.Sequential(*layers, nn.RMSNorm(width), nn.Linear(width, vocabulary, bias=False))


def on_meta(make: Any) -> nn.Module:
    with torch.device("meta"):
        model: nn.Module = make()
    return model


def _one_rank(rank: int, size: int, folder: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store = dist.FileStore(str(folder / "store"), size)  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    model: Any = fully_shard(equal_layers(), mesh=init_device_mesh("cpu", (size,)))
    model(torch.randn(1, 512)).sum().backward()
    for param in model.parameters():
        param.grad.to_local().normal_()
    found = {preset: count(model, build(model, preset)) for preset in PRESETS}
    (folder / f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


def layers() -> None:
    """On gloo ranks. Each figure is that of the rank where it is largest."""
    print(
        "| preset | ranks | state / even share | collectives | traffic / shard | temporaries, MiB |"
    )
    for size in (2, 4, 8):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(_one_rank, (size, Path(folder)), size)  # type: ignore[attr-defined, no-untyped-call]
            ranks = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
        for preset in PRESETS:
            most = Counts(*map(max, zip(*(own[preset] for own in ranks), strict=True)))
            share = state_bytes(build(on_meta(equal_layers), preset)) / size
            print(
                f"| `{preset}` | {size} | {most.state / share:.2f} | {most.collectives} | "
                f"{most.traffic / most.shard:.2f} | {most.temporaries / 2**20:.1f} |",
                flush=True,
            )


def fullest_rank(preset: str, size: int) -> int:
    """The rank that owns the most state."""
    held: Counter[int] = Counter({0: 0})
    with pretended(0, size) as mesh:
        for stage in build(shard(on_meta(llama_8b), mesh), preset)._ready()._owned:
            for _, entries in stage._entries:
                for entry in entries:
                    held[entry.parcel.owner[0]] += torch.Size(entry.parcel.shape).numel()
    return held.most_common(1)[0][0]


def llama() -> None:
    """On a pretended rank: the one that owns the most state. Sizes are in GiB."""
    print("| preset | ranks | shard | state: mean | state | temporaries | collectives | traffic |")
    for preset in ("adamw", "muon", "soap_muon", "soap", "kl_shampoo", "galore"):
        whole = state_bytes(build(on_meta(llama_8b), preset))
        for size in (64, 512):
            with pretended(fullest_rank(preset, size), size) as mesh:
                model = shard(on_meta(llama_8b), mesh)
                own = count(model, build(model, preset), steps=1)
            sizes = [own.shard, whole / size, own.state, own.temporaries]
            cells = " | ".join(f"{nbytes / 2**30:.2f}" for nbytes in sizes)
            print(
                f"| `{preset}` | {size} | {cells} | {own.collectives} | {own.traffic / 2**30:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    for name in sys.argv[1:] or ["layers", "llama"]:
        {"layers": layers, "llama": llama}[name]()
