"""Checks that some node takes each `weight_decay`, `betas`, `eps` or `momentum` that is given."""

from collections.abc import Mapping

from optzero.config.document import Findings, Given, overrides_removing
from optzero.core.node import WORDS, Chain, nodes_taking


def check_taken(words: Mapping[str, Given], chain: Chain, rank: float, findings: Findings) -> None:
    """Reports each that does nothing. Those below `rank` are a preset's, and may be idle."""
    for word in WORDS:
        given, nodes = words.get(word), nodes_taking(chain, word)
        if given is None or given.rank < rank:
            continue
        if not nodes and word != "weight_decay":
            findings.warn(given, f"no node in the chain takes {word}, so it does nothing.")
        elif not nodes and given.value:
            findings.refuse(
                given,
                "no node in the chain takes weight_decay. Add WeightDecay to the chain, "
                f"or unset it{overrides_removing(given)}.",
            )
        elif word == "betas" and len(given.value) > max(2, *(len(n.words[word]) for n in nodes)):
            findings.refuse(given, "no node in the chain takes a third beta. Give two.")
