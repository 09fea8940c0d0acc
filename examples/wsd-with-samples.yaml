# A named size, a constant learning rate with a late decay, and samples during training. Try `milepost plan` first.
run: runs/wsd-small
data:
  train: corpus/*.jsonl.zst
tokenizer: {vocab_size: 32_768}
model:
  size: small  # nano, micro, small, base, large or xl
  logit_softcap: 30
  attention_softcap: 50  # null is faster
train:
  steps: 20_000
  optimizer: {name: adamw, lr: 6e-4, weight_decay: 0.1, decay: [matrices, embedding, head]}
  schedule: {name: wsd, warmup_steps: 500, decay_ratio: 0.2, decay_shape: cosine, min_lr_ratio: 0.1}
  clip_norm: 0
hardware: {compile: auto, activation_checkpointing: true}
evaluate:
  every_steps: 500
  prompts: ["Once upon a time", "The meaning of"]
