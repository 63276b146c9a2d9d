# From train.csv to submission.csv. data.root holds the pictures, and data.labels their ids and labels.
#
#   xlatrain competition.yaml data.fold=0 output_dir=runs/fold0
#   xlatrain competition.yaml data.fold=1 output_dir=runs/fold1
#   xlatrain predict runs/fold0 input/test --with runs/fold1 --passes 4 --output submission.csv
model: {name: timm/resnet18.a1_in1k, pretrained: true}
data:
  name: image_folder
  root: input/train
  labels: input/train.csv
  folds: 5
  fold: 0
  image_size: 224
  resized_crop: 0.6
  flip: true
  cache: true
loss: {label_smoothing: 0.1}
optimizer: {name: adamw, lr: 2e-3, weight_decay: 0.05, decay_biases_and_norms: false, layer_decay: 0.9}
schedule: {name: cosine, warmup_steps: 20}
eval: {metrics: [f1, auc], metric: val_f1, keep_outputs: true}
epochs: 10
global_batch_size: 128
