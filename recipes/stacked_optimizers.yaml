# AdamW inside SWA inside Lookahead, all in the compiled step. For EMA, write `ema: true` in
# place of `swa`.
model: cnn
data: {name: digits, mixup: 0.2}
loss: {name: cross_entropy, label_smoothing: 0.1}
optimizer:
  name: adamw
  lr: 1e-2
  weight_decay: 0.05
  decay_biases_and_norms: false
  swa: {start_step: 130, every_steps: 10}
  lookahead: {every_steps: 5, alpha: 0.5}
epochs: 10
global_batch_size: 64
eval: {every_steps: 110}
