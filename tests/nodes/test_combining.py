import numpy as np
import pytest
import torch

import optzero
from optzero import nodes as n
from tests.nodes.pinned import G, P, close, on_vector, steps, steps_of

SIGN, EXP, ABS = np.sign(G), np.exp(G), abs(G)


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"Sum": [2, "Sign", 0.5, "Exp"]}, 2.5 + SIGN + EXP),
        ({"Sum": [["Abs", "Sqrt"]]}, ABS**0.5),
        ({"Sum": [[], "Params"]}, G + P),
        ({"Mean": [1, 2, "Exp"]}, (3 + EXP) / 3),
        ({"Prod": [3, "Sign", "Exp"]}, 3 * SIGN * EXP),
        ({"MaximumModules": [0, "Sign", []]}, np.maximum(0, np.maximum(SIGN, G))),
        ({"MinimumModules": ["Exp", 1, "Abs"]}, np.minimum(1, np.minimum(EXP, ABS))),
        ({"Median": [0, "Exp", []]}, np.median([0 * G, EXP, G], 0)),
        ({"Median": ["Sign", 0, "Exp", []]}, np.median([SIGN, 0 * G, EXP, G], 0)),
        ({"Median": ["Exp", "Abs", 0, "Sign", []]}, np.median([EXP, ABS, 0 * G, SIGN, G], 0)),
        ({"WeightedSum": {"inputs": [2, "Sign", []], "weights": [1, 3, -5]}}, 2 + 3 * SIGN - 5 * G),
        (
            {"WeightedMean": {"inputs": [2, "Sign", []], "weights": [1, 3, 4]}},
            (2 + 3 * SIGN) / 8 + G / 2,
        ),
        ({"Add": 2}, G + 2),
        ({"Add": ["Sign", "Exp"]}, SIGN + EXP),
        ({"Sub": "Sign"}, G - SIGN),
        ({"Sub": [1, "Exp"]}, 1 - EXP),
        ({"Mul": 0.5}, G / 2),
        ({"Mul": "1e-3"}, G / 1000),
        ({"Mul": [["Abs", "Sqrt"]]}, G * ABS**0.5),
        ({"Div": 4}, G / 4),
        ({"Div": [2, []]}, 2 / G),
        ({"Div": [["Sign"], ["Exp"]]}, SIGN / EXP),
        ({"Pow": 3}, G**3),
        ({"Pow": [2, "Identity"]}, 2**G),
        ({"Pow": ["Abs", 0.3]}, ABS**0.3),
        (n.Mul(0.5), G / 2),
        (n.Div(n.Exp()), G / EXP),
    ],
    ids=lambda value: "" if isinstance(value, np.ndarray) else str(value),
)
def test_value(entry, expected):
    close(steps(entry), expected)


def test_a_lone_operand_takes_its_settings_from_nodes():
    close(steps({"Div": "three"}, nodes={"three": {"type": "Fill", "value": 3}}), G / 3)


def test_operands_that_cannot_be_fused_see_the_same_update():
    entry = {"Sub": [{"UnaryLambda": "sin"}, {"UnaryParameterwiseLambda": "cos"}]}
    close(steps("Abs", entry), np.sin(ABS) - np.cos(ABS))


def test_median_does_not_hide_a_nan():
    found = on_vector({"Median": ["Sqrt", 1, 2]}, grads=[[-1.0, 9.0]])
    np.testing.assert_array_equal(found, [[np.nan, 2]])


def test_adam_from_its_parts():
    parts = [
        [{"EMA": {"debiased": True}}],
        [{"SqrtEMASquared": {"debiased": True}}, {"Add": 1e-8}],
    ]
    close(steps({"Div": parts}, lr=0.1), steps_of(lambda params: torch.optim.Adam(params, lr=0.1)))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"Sum": [1, 2]}, "at least one operand must be a chain"),
        ({"Sum": 1}, "at least one operand must be a chain"),
        ({"Mul": [1, 2]}, "at least one operand must be a chain"),
        ({"Mul": True}, "boolean"),
        ({"Mul": []}, "one or more chains"),
        ({"Div": ["Sign", "Abs", "Sqrt"]}, "one or two operands, not 3.*brackets"),
        ({"Div": {"Fill": 2}}, r"Fill is a node. Put it in brackets: \[{Fill: ...}\].$"),
        ({"Div": 0}, "cannot be 0"),
        ({"WeightedSum": {"inputs": ["Sign", 1], "weights": [1]}}, "each of 2 inputs, not 1"),
        ({"WeightedMean": {"inputs": ["Abs"] * 3, "weights": [0.1, 0.2, -0.3]}}, "sum to 0"),
    ],
)
def test_refusal(entry, message):
    with pytest.raises(optzero.ConfigError, match=message):
        steps(entry)
