# A second run: the first one's weights with a fresh optimizer and a longer context, on data it has not seen.
# To chain both runs in one config, see docs/guides/stages.md.
run: runs/stage-2
init_from: runs/stage-1
seed: 0  # the first run's, so that the offset is into the same order
data:
  train:
    - {path: tokens/train-*.bin, dtype: uint16}
  validation: {path: tokens/validation.bin, dtype: uint16}
  offset_tokens: 5B  # what the first run took
tokenizer: tokens/tokenizer.model
model: {rope_theta: 500_000, expected_parameters: 100_682_496}
train:
  tokens: 1B
  seq_len: 4096
  batch_tokens: 524_288
  optimizer: {name: adamw, lr: 1e-4}
  schedule: {name: cosine, warmup_ratio: 0.02, min_lr_ratio: 0.1}
hardware: {parallel: ddp, compile: true}
log: {format: json}
