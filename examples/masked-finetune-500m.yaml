# Fine-tunes a 500M model on tokens made elsewhere, with loss only where the mask is 1.
# To pretrain instead, replace `init_from` with:
#   model: {layers: 24, hidden: 1280, heads: 20, kv_heads: 4, ffn: 3584, vocab_size: 32_768}
run: runs/finetuned-500m
init_from: runs/pretrained-500m@best
data:
  train: {path: tokens/train.bin, dtype: uint32, mask: tokens/mask.bin}
train:
  steps: 3000
  seq_len: 1024
  batch_tokens: 65_536
  optimizer: {name: adamw, lr: 2e-5, weight_decay: 0.1, decay: [matrices, embedding, head, vectors]}
  schedule: {name: cosine, warmup_steps: 100, min_lr_ratio: 0.1}
chunk: {steps: 500}
hardware: {precision: auto}  # or bf16, fp16, fp32
