# @package _global_
# The smallest BERT is fine-tuned whole, to restore punctuation.
kept_out: true
steps: 80
batch_size: 16
lr: {adamw: 0.001953125, adamw_low: 0.0001953125, sgd: 0.03125}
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
    rank: null
