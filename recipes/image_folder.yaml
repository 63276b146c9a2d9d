# Your own images: data.root holds train/CLASS/*.jpg and val/CLASS/*.jpg.
# With no val/ folder, add data.val_fraction: 0.1.
model: resnet18
data: {name: image_folder, root: data/images, image_size: 224, crop: 0.125, flip: true}
optimizer: {name: adamw, lr: 1e-3, weight_decay: 0.05, decay_biases_and_norms: false}
schedule: {name: cosine, warmup_steps: 20}
epochs: 20
batch_size: 32
