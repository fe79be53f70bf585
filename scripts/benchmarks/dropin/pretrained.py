"""Fine-tunes a pretrained BERT to restore the punctuation of a text, whole or by LoRA.

Its embeddings are cut to the text's most frequent words and to the length of a window.
"""

import copy
from collections import Counter
from functools import cache
from itertools import pairwise
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import pad

from scripts.benchmarks.dropin.data import Data, windows

MARKS = (",", ".", ":", ";", "?", "!")
_UNKNOWN, _FIRST, _LAST = range(3)  # The rows of [UNK], [CLS] and [SEP].


def punctuation(path: str, name: str, words: int, context: int, held: int) -> Data:
    """The words of a text without its marks, and the mark that follows each, or 0 for none."""
    _, tokens, labels = _read(path, name, words)
    return windows(tokens, labels, context, held)


class Tagger(nn.Module):
    """The pretrained encoder with a new head. With a `rank`, only LoRA and the head are trained."""

    def __init__(self, path: str, name: str, words: int, context: int, rank: int | None) -> None:
        super().__init__()
        self.encoder = copy.deepcopy(_encoder(path, name, words, context)).train()
        self.classifier = nn.Linear(self.encoder.config.hidden_size, len(MARKS) + 1)
        # The head starts at the marks' frequencies, so that no run is spent on learning those.
        nn.init.normal_(self.classifier.weight, std=0.002)
        self.classifier.bias.data = _read(path, name, words)[2].bincount().log().log_softmax(0)
        if rank is not None:
            import peft

            config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=["query", "value"])
            peft.inject_adapter_in_model(config, self.encoder)

    def forward(self, tokens: Tensor) -> Tensor:
        framed = pad(pad(tokens, (1, 0), value=_FIRST), (0, 1), value=_LAST)
        return self.classifier(self.encoder(framed).last_hidden_state[:, 1:-1])


@cache
def _read(path: str, name: str, words: int) -> tuple[list[int], Tensor, Tensor]:
    """The tokenizer's ids of the words that are kept, the text in those words, and its labels."""
    tokenizer = transformers.BertTokenizer.from_pretrained(name)
    marks = {key: n for n, key in enumerate(tokenizer.convert_tokens_to_ids(list(MARKS)), start=1)}
    ids = tokenizer(Path(path).read_text(), add_special_tokens=False, verbose=False)["input_ids"]
    pairs = [(a, marks.get(b, 0)) for a, b in pairwise(ids) if a not in marks]
    frequent = Counter(word for word, _ in pairs).most_common(words - 3)
    special = [tokenizer.unk_token_id, tokenizer.cls_token_id, tokenizer.sep_token_id]
    kept = [*special, *(word for word, _ in frequent)]
    rows = {word: row for row, word in enumerate(kept)}
    table = torch.tensor([(rows.get(word, _UNKNOWN), mark) for word, mark in pairs])
    return kept, table[:, 0], table[:, 1]


@cache
def _encoder(path: str, name: str, words: int, context: int) -> nn.Module:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    with torch.random.fork_rng():  # A seed gives the same head whether or not this is cached.
        model = transformers.BertModel.from_pretrained(name, add_pooling_layer=False, **dropouts)
    kept, tables = _read(path, name, words)[0], model.embeddings
    for key, rows in (("word_embeddings", kept), ("position_embeddings", range(context + 2))):
        weight = getattr(tables, key).weight.detach()[list(rows)]
        setattr(tables, key, nn.Embedding.from_pretrained(weight, freeze=False))
    return model
