model:
  name: mlp
  args:
    hidden:
    - 3
  num_classes: null
  pretrained: false
  config: null
  freeze: []
data:
  name: digits
  args: {}
  root: data
  url: null
  image_size: null
  crop: 0.0
  flip: false
  normalize: true
  val_fraction: null
  transform: null
  cache: false
  on_device: auto
  collate_fn: null
  device_transform: null
  mixup: 0.0
  tokenizer: null
  fields: []
  max_length: null
  max_target_length: null
  pack: false
loss:
  name: cross_entropy
  args: {}
  label_smoothing: 0.0
objective: null
optimizer:
  name: adamw
  args: {}
  lr: 0.01
  weight_decay: null
  momentum: null
  nesterov: null
  betas: null
  eps: 0.001
  clip_norm: null
  decay_biases_and_norms: true
  groups: []
  rowwise: []
  swa: null
  lookahead: null
  ema: null
schedule:
  name: constant
  args: {}
  warmup_steps: null
  final_factor: null
  every_steps: null
  every_epochs: null
  gamma: null
epochs: null
max_steps: 12
batch_size: null
global_batch_size: 8
num_workers: auto
cores: 4
device: cpu
seed: 42
precision: fp32
reduce_dtype: fp32
matmul_precision: default
capture: auto
steps_per_execution: auto
unroll: false
accumulate: 1
parallel: fsdp
mesh:
  model: 2
sharding:
  "*.weight":
  - model
remat: []
log_every: 5
eval:
  every_steps: null
  max_examples: 8
  metric: val_loss
  mode: auto
checkpoint:
  every_steps: 8
  every_minutes: null
  keep: 3
  best: true
early_stopping: null
timeout: 600.0
profile: false
callbacks: []
init_from: null
output_dir: null
import_paths: []
