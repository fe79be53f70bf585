# @package _global_
# The smallest BERT is fine-tuned by LoRA, to restore punctuation.
kept_out: false
steps: 80
batch_size: 16
lr: {adamw: 0.0078125, adamw_low: 0.00078125, sgd: 0.0625}
data:
  _target_: scripts.benchmarks.dropin.pretrained.punctuation
  path: ${text}
  name: google/bert_uncased_L-2_H-128_A-2
  words: 512
  context: 16
  held: 96
model:
  net:
    _target_: scripts.benchmarks.dropin.pretrained.Tagger
    path: ${text}
    name: ${data.name}
    words: ${data.words}
    context: ${data.context}
    rank: 8
