"""Fine-tunes a small BERT with LoRA and the `Trainer` of transformers, by `optimizer.yaml`.

    python train.py

The model learns to tell lines of Python's manual from PyTorch's. The first run downloads it.
"""

import random
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    EvalPrediction,
    Trainer,
    TrainingArguments,
    set_seed,
)

import optzero

MODEL = "google/bert_uncased_L-2_H-128_A-2"


def labelled_lines() -> list[tuple[str, int]]:
    """800 lines of Python's manual, with the label 0, and 800 of PyTorch's, with the label 1."""
    manuals = topics.values(), [layer.__doc__ or "" for layer in vars(torch.nn).values()]
    labelled = []
    for label, pages in enumerate(manuals):
        lines = {" ".join(line.split()[:12]) for page in pages for line in page.splitlines()}
        long = sorted(line for line in lines if len(line.split()) >= 8)
        labelled += [(line, label) for line in random.sample(long, 800)]
    return random.sample(labelled, len(labelled))


def accuracy(result: EvalPrediction) -> dict[str, float]:
    return {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()}


def main() -> None:
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    data = [dict(tokenizer(line), label=label) for line, label in labelled_lines()]
    model = AutoModelForSequenceClassification.from_pretrained(MODEL)
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", target_modules="all-linear"))

    optimizer = optzero.build(model, Path(__file__).with_name("optimizer.yaml"))
    trainer = Trainer(
        model,
        TrainingArguments("outputs/lora", per_device_train_batch_size=16, max_steps=150),
        train_dataset=data[400:],
        eval_dataset=data[:400],
        processing_class=tokenizer,
        compute_metrics=accuracy,
        optimizers=(optimizer, None),
    )
    trainer.train()
    print(f"validation accuracy {trainer.evaluate()['eval_accuracy']:.3f}")


if __name__ == "__main__":
    main()
