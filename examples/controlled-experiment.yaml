# One arm of an experiment: 100M words, which are ten epochs of a corpus of 10M, with lengths and dropout on a schedule.
# For another arm, change `run` and the model. The arms share their tokens through `data.store`.
run: runs/arm-gated
seed: 1
data:
  train: corpus/
  store: runs/shared-data
tokenizer: {vocab_size: 16_384}
model: {layers: 12, hidden: 384, heads: 6, kv_heads: 6, ffn: 1024, attention_gate: true}
train:
  words: 100M
  seq_len: 128
  seq_len_schedule:
    - {after_epochs: 3, seq_len: 256}
    - {after_epochs: 7, seq_len: 512}
  batch_tokens: 16_384
  ffn_dropout: [0.0, 0.1]
  average: {every_steps: 100, last_ratio: 0.2}
hardware: {strict_code: true, deterministic: true, max_memory_gb: 15}
keep: {milestones: [0], epochs: true}
