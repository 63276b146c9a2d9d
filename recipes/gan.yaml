# A conditional GAN that draws digits, with its own step and two optimizers.
model: gan:Gan
data: {name: digits, normalize: false, val_fraction: 0}
step: gan:step
optimizers:
  d: {name: adam, lr: 2e-3, betas: [0.5, 0.99], match: d}
  g: {name: adam, lr: 1e-3, betas: [0.5, 0.99], match: g, ema: {decay: 0.99}}
max_steps: 3000
global_batch_size: 128
log_every: 500
