import pytest
import torch
from pydantic import Field

from optzero import nodes as n
from optzero.core.errors import ChainWarning, ConfigError
from optzero.core.kinds import Pointwise
from optzero.core.node import Inner, label, labelled, walk
from optzero.optimizer.modular import Spec


class Unlisted(Pointwise):
    factor: float = Field(1.0, description="A factor.")
    eps: float = Field(0.0, description="Not torch's eps.")
    inner: Inner = Field((), description="A child.")


def labels(spec):
    return [label(node) for _, node in walk(spec._blueprint.chain)]


@pytest.mark.parametrize(
    "text",
    [
        "chain: [{ClipNorm: {max_norm: 2}}, Adam]",
        "chain: [{ClipNorm: 2}, {Adam: null}]",
        "chain: [ClipNorm, null, {Adam: {}}]\nnodes: {ClipNorm: 2}",
        "chain: [clip_norm, ADAM]\nnodes: {clipnorm: {max_norm: 2}}",
        "chain: [{ClipNorm: {ord: 2}}, Adam]\nnodes: {ClipNorm: {max_norm: 2}}",
        "chain: [{ClipNorm: '2e0'}, Adam]\nnodes: {ClipNorm: {max_norm: 2}}",
        "chain: [{ClipNorm: 2}, off1, Rprop, Adam]\nnodes: {off1: null, Rprop: null}",
    ],
)
def test_every_form_of_entry_gives_the_same_nodes(load, text):
    assert load(text, lr=0.1)._blueprint.chain == (n.ClipNorm(max_norm=2), n.Adam(), n.LR())


def test_labels_let_one_type_appear_twice(load):
    spec = load("""
        lr: 0.1
        chain: [fast, slow, Fast]
        nodes:
          fast: {type: HeavyBall, momentum: 0.5}
          slow: {type: heavy_ball, momentum: 0.99}
          Fast: {type: HeavyBall, momentum: 0.1}
    """)
    assert labels(spec) == ["fast", "slow", "Fast", "LR"]
    assert [node.momentum for node in spec._blueprint.chain[:3]] == [0.5, 0.99, 0.1]


def test_a_list_of_chains_is_not_a_chain(load):
    two = load("[{Sum: {inputs: [Adam, Rprop, 2, '1e-3']}}]", lr=0.1)._blueprint.chain[0]
    one = load("[{Sum: {inputs: [[Adam, Rprop]]}}]", lr=0.1)._blueprint.chain[0]
    assert two.inputs == ((n.Adam(),), (n.Rprop(),), 2.0, 0.001)
    assert one.inputs == ((n.Adam(), n.Rprop()),)


def test_labels_and_words_reach_children_but_words_stop_at_a_solver(load):
    spec = load("""
        lr: 1
        eps: 0.25
        chain: [{NewtonSolver: {solver: a, inner: a}}]
        nodes: {a: {type: Adam, beta1: 0.5}}
    """)
    node = spec._blueprint.chain[0]
    assert (node.inner[0].beta1, node.inner[0].eps) == (0.5, 0.25)
    assert (node.solver[0].beta1, node.solver[0].eps) == (0.5, 1e-8)
    assert Spec(**spec.keywords) == spec


def test_nodes_reaches_into_a_default_child_chain(load):
    spec = load("{lr: 1, chain: [NewtonSolver], nodes: {LBFGS: {history_size: 3}}}")
    assert spec._blueprint.chain[0].solver[0].history_size == 3


def test_a_word_reaches_only_nodes_that_declare_it():
    spec = Spec(lr=0.1, eps=0.5, betas=[0.1, 0.2], chain=[Unlisted(), "Adam"])
    unlisted, adam, _ = spec._blueprint.chain
    assert (unlisted.eps, adam.eps, adam.beta1, adam.beta2) == (0, 0.5, 0.1, 0.2)


def test_objects_take_words_and_settings_by_their_label():
    chain = [labelled(Unlisted(inner=n.Adam(beta1=0.5)), "mine")]
    spec = Spec(lr=0.1, eps=0.5, chain=chain, nodes={"mine": {"factor": 3}})
    node = spec._blueprint.chain[0]
    assert (label(node), node.factor, node.inner) == ("mine", 3, (n.Adam(beta1=0.5, eps=0.5),))
    assert Spec(**spec.keywords) == spec


def test_an_object_conflicts_as_inline_settings_do():
    with pytest.raises(ConfigError, match=r"chain.0.eps: .* 0.1 here and 0.2 at eps.*'eps=null'\."):
        Spec(lr=0.1, eps=0.2, chain=[n.Adam(eps=0.1)])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("chain: [Adm]", "chain.0: there is no node called 'Adm'. Did you mean Adam?"),
        ("chain: [fsat]\nnodes: {fast: {type: Adam}}", "Did you mean fast?"),
        ("chain: [x]\nnodes: {x: {beta1: 0.5}}", "nodes.x: there is no node called 'x'. If it"),
        ("chain: [x]\nnodes: {x: {type: Adm}}", "nodes.x.type: there is no node called 'Adm'"),
        ("chain: [{Adam: 0.5}]", "chain.0.Adam: Adam takes only named settings"),
        ("chain: [Adam]\nnodes: {Adam: 0.5}", "nodes.Adam: Adam takes only named settings"),
        ("chain: [adam]\nnodes: {adam: {type: Rprop}}", "the label spells Adam, another type"),
        ("chain: [Adam]\nnodes: {Adam: {}, adam: {}}", "both spell Adam"),
        (
            "chain: [a]\nnodes: {a: {type: Sum, inputs: [b]}, b: {type: Sum, inputs: [a]}}",
            "a > b > a",
        ),
        ("chain: [{Sum: {inputs: [Adam, null]}}]", "chain.0.Sum.inputs: expected a list"),
        ("chain: [{Sum: {inputs: [Adam, true]}}]", "not the boolean True"),
        ("chain: {Adam: {}, Rprop: {}}", "write several nodes as a list"),
        ("chain:\n- Adam:\n  beta1: 0.5", "Indent a node's settings"),
        ("chain: [{type: Adam}]", "In a chain, write {Adam: {...}}"),
        ("chain: [[Adam]]", "Remove one pair of brackets"),
        ("chain: Adam, Rprop", "A list needs brackets"),
        ("chain: [Adam, false]", "To switch a node off, write null"),
        ("chain: [Adam]\nnodes: [Adam]", "nodes: expected settings by label"),
        ("chain: [Adam]\nnodes: {Adam.beta1: 0.5}", "a label is a letter"),
        ("chain: [{Adam: {lr: 0.5}}]", "Write lr at the top level"),
        ("chain: [Adam]\nbeta1: 0.5", "goes under nodes.<label>.beta1"),
        ("chain: [Adam]\nweight_decai: 0", "Did you mean weight_decay?"),
        ("chain: [Adam]\nbetas: [0.9, 1]", "betas: 1.0 is not in [0, 1). It sets Adam's beta2."),
        ("chain: [Adam]\nbetas: [0.9, 0.9, 0.9]", "third beta"),
        ("chain: [Adam]\nbetas: (0.9, 0.99)", "expected a list such as [0.9, 0.999]"),
        ("chain: [Adam]\nweight_decay: 0.1", "no node in the chain takes weight_decay"),
        ("chain: [Adam]\namsgrad: true", "amsgrad: only false is accepted"),
        ("chain: [Adam]\nstate_dtype: flaot32", "Did you mean float32?"),
        ("chain: [Adam]\nnodes: {Rprop: {nplsu: 2}}", "Did you mean nplus?"),
        ("seed: 1", "needs a chain or a preset"),
        ("preset: adamv", "there is no preset called 'adamv'. Did you mean adam"),
    ],
)
def test_faults_name_their_cause(refusal, text, expected):
    assert expected in refusal(text, lr=0.1)


def test_one_error_lists_every_fault_with_its_line(refusal):
    text = """\
lr: -1
chain: [Adam, Rprp]
nodes:
  Adam:
    bet1: 0.5
    beta2: 1.5
groups:
  - match: {min_dim: 2}
"""
    assert refusal(text).splitlines() == [
        "c.yaml:1  lr: -1 is not in [0, inf).",
        "c.yaml:2  chain.1: there is no node called 'Rprp'. Did you mean Rprop?",
        "c.yaml:5  nodes.Adam.bet1: Adam has no such field. Did you mean beta1?",
        "c.yaml:6  nodes.Adam.beta2: 1.5 is not in [0, 1).",
        "c.yaml:8  groups.0.match.min_dim: Selector has no such field. Did you mean min_ndim?",
    ]


def test_settings_that_do_nothing_draw_one_warning_each(doubts):
    assert doubts("lr: 1\nmomentum: 0.5\nweight_decay: 0\nchain: [Adam]\nnodes: {Rprop: {}}") == [
        "c.yaml:5  nodes.Rprop: the chain does not use Rprop, so this does nothing.",
        "c.yaml:2  momentum: no node in the chain takes momentum, so it does nothing.",
    ]


def test_a_label_with_nothing_after_it_is_not_switched_off_in_silence(load):
    with pytest.warns(ChainWarning, match="c.yaml:4  nodes.Adam: nothing follows"):
        assert labels(load("lr: 1\nchain: [Adam]\nnodes:\n  Adam:\n")) == ["LR"]


def test_what_an_adam_config_leaves_behind_is_ignored(load):
    spec = load("""
        {_target_: optzero.Optimizer, _partial_: true, fused: true, foreach: null, amsgrad: false,
         maximize: false, capturable: false, differentiable: false, eps: null,
         lr: 0.1, chain: Adam, seed: 3, compile: false, state_dtype: torch.bfloat16}
    """)
    plan = spec._blueprint
    assert plan.chain == (n.Adam(), n.LR())
    assert (plan.lr, plan.seed, plan.compile, plan.state_dtype) == (0.1, 3, False, torch.bfloat16)
