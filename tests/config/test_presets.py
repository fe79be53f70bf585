import pytest

from optzero import nodes as n
from optzero.config.load.presets import preset_names
from optzero.core.errors import ChainWarning
from optzero.core.node import labelled
from optzero.core.registry import registry
from optzero.optimizer.modular import Spec

MINE = """
lr: 0.5
weight_decay: 0.25
betas: [0.1, 0.2]
chain: [clip, Adam, WeightDecay]
nodes:
  clip: {type: ClipNorm, max_norm: 3}
  Adam: {eps: 0.125}
"""
CLIP = labelled(n.ClipNorm(3), "clip")
ADAM = n.Adam(beta1=0.1, beta2=0.2, eps=0.125)
DECAY = n.WeightDecay(0.25)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ({}, [CLIP, ADAM, DECAY]),
        ({"eps": 1}, [CLIP, n.Adam(beta1=0.1, beta2=0.2, eps=1), DECAY]),
        ({"nodes.adam.beta2": 0.9}, [CLIP, n.Adam(beta1=0.1, beta2=0.9, eps=0.125), DECAY]),
        ({"betas": None}, [CLIP, n.Adam(eps=0.125), DECAY]),
        ({"nodes.clip": 7}, [labelled(n.ClipNorm(7), "clip"), ADAM, DECAY]),
        ({"nodes.clip.type": "Rprop"}, [labelled(n.Rprop(), "clip"), ADAM, DECAY]),
        ({"nodes.WeightDecay": None}, [CLIP, ADAM]),
        ({"chain": [{"WeightDecay": 0.5}]}, [n.WeightDecay(0.5)]),
        ({"chain.0": None}, [ADAM, DECAY]),
    ],
)
def test_what_the_user_writes_beats_the_preset_wherever_each_wrote_it(ship, written, expected):
    ship(MINE)
    spec = Spec.load(preset="mine", **written)
    assert spec._blueprint.chain == (*expected, n.LR())
    assert "preset" not in spec.keywords
    assert Spec(**spec.keywords) == spec


def test_the_users_lr_node_beats_the_presets_lr(ship):
    ship(MINE)
    assert Spec(preset="mine", chain=["WeightDecay", {"LR": 2}])._blueprint.lr == 2


def test_the_user_may_not_disagree_with_themselves(ship, refusal):
    ship(MINE)
    assert "0.2 here and 0.1 at eps" in refusal(
        "{preset: mine, eps: 0.1, nodes: {Adam: {eps: 0.2}}}"
    )


def test_a_new_chain_that_loses_the_presets_decay_says_so(ship):
    ship(MINE)
    with pytest.warns(ChainWarning, match="weight_decay of 0.25"):
        Spec(preset="mine", chain=["Rprop"])


@pytest.mark.parametrize("name", preset_names())
def test_shipped_presets_draw_no_warning_and_survive_a_file(load, name):
    spec = Spec(preset=name)
    assert load(spec.to_yaml()) == spec


@pytest.mark.filterwarnings("ignore::optzero.core.errors.ChainWarning")
def test_every_example_survives_a_file(load):
    specs = {name: Spec(**node.example) for name, node in registry.items()}
    assert [name for name, spec in specs.items() if load(spec.to_yaml()) != spec] == []
