# A general optimisation problem: 10,000 free parameters, and no network.
model: {name: "problems:Coefficients", args: {size: 10000}}
data: {name: "problems:least_squares", args: {rows: 20480, size: 10000}}
objective: problems:squared_error
optimizer: {name: sgd, lr: 0.015, momentum: 0.9}
schedule: cosine
max_steps: 1000
global_batch_size: 1024
log_every: 100
