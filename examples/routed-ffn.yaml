# Trains the network in routed_ffn.py.
run: runs/routed-ffn
data:
  train: corpus/
tokenizer: {vocab_size: 8192}
model:
  factory: routed_ffn.py:build
  options: {width: 256, layers: 4, heads: 4, experts: 4}
train: {steps: 2000, seq_len: 256, batch_tokens: 16_384}
