# The smallest job: a slope and an intercept, from two NumPy arrays.
model: problems:Line
data: problems:noisy_line
loss: mse
optimizer: {name: adam, lr: 0.1}
schedule: cosine
epochs: 50
global_batch_size: 1024
log_every: 100
