# Your own code around the loop. All of it is in own_code.py.
model: {name: mlp, num_classes: 2, args: {in_features: 3, hidden: [32]}}
data:
  name: own_code:rings
  collate_fn: own_code:collate
  device_transform: own_code:add_radius
optimizer: {name: "torch.optim:NAdam", lr: 1e-2}
callbacks: {name: "own_code:good_enough", args: {accuracy: 0.99}}
max_steps: 2000
global_batch_size: 64
eval: {every_steps: 20, max_examples: 500}
