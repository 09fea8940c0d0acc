# One long run across whatever hardware is free: fifty epochs over a corpus of about 1B tokens.
# Nothing here names a device, so each machine picks its own precision, micro-batch and process count.
run: s3://my-bucket/runs/any-hardware-135m
data:
  train: s3://my-bucket/corpus/*.parquet
  validation: 0.001
tokenizer: HuggingFaceTB/SmolLM2-135M
model:
  layers: 30
  hidden: 576
  heads: 9
  kv_heads: 3
  ffn: 1536
  qk_norm: false
  tie_embeddings: true
  zero_init_outputs: false
  expected_parameters: 134_515_008
train:
  epochs: 50
  seq_len: 2048
  batch_tokens: 16_384
  optimizer: {name: adamw, lr: 6e-4, betas: [0.9, 0.95], eps: 1e-8, weight_decay: 0.1}
  schedule: {name: linear, warmup_steps: 2000, min_lr_ratio: 0.1}
  clip_norm: 1.0
chunk: {steps: 2000, minutes: 10}
hardware: {activation_checkpointing: true}
keep: {last: 3, token_milestones: [1B, 10B, 25B]}
