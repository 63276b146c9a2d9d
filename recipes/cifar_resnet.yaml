# ResNet-50 on CIFAR-10. The images stay 32 px until they are on the device.
model: {name: resnet50, num_classes: 10}
data: {name: cifar10, root: data, image_size: 224, crop: 0.125, flip: true}
optimizer: {name: adam, lr: 1e-3}
schedule: {name: cosine, warmup_steps: 10}
epochs: 10
batch_size: 32
seed: 42
