# Mini-batch variational inference with a global variable and a local one for each row.
model: {name: "variational:Guide", args: {rows: 2048}}
data: {name: "variational:measurements", args: {rows: 2048}}
objective: variational:negative_elbo
optimizer:
  name: adam
  lr: 0.1
  betas: [0.9, 0.99]
  rowwise: local_*   # Momentum must not move the rows that are outside the batch.
schedule: cosine
epochs: 300
global_batch_size: 512
steps_per_execution: 4
log_every: 200
