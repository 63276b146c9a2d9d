model: {name: "stream:model"}
data: stream:data
loss: mse
optimizer: {name: adamw, lr: 0.01, eps: 0.001}
schedule: cosine
max_steps: 270
cores: 2
device: cpu
batch_size: 2
num_workers: 0
log_every: 1
checkpoint: {every_steps: 260, best: false}
