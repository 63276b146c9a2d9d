# A small convolutional net on Fashion-MNIST.
model: cnn
data: {name: fashion_mnist, root: data}
optimizer: {name: adam, lr: 4e-3}
schedule: one_cycle
epochs: 3
global_batch_size: 128
log_every: 100
