# scikit-learn's 1,797 handwritten digits. Needs no network, and takes seconds.
model: cnn
data: digits
optimizer: {name: adamw, lr: 1e-2}
schedule: {name: cosine, warmup_steps: 10}
epochs: 10
global_batch_size: 64
