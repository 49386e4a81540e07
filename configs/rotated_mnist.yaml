# DomainBed's RotatedMNIST, with its network and its default settings.
method: erm
data: {root: data/MNIST, layout: rotated_mnist, target: 0, pixels: plain, image_size: 28, batch_per_domain: 64}
augment: {crop: false, flip: 0, jitter: 0, gray: 0}
model: {name: mnist_cnn, pretrained: false}
train: {steps: 5001, eval_every: 100}
optim: {name: adam, lr: 1e-3}
rows:
  - {when: {method: erm++}, set: {erm_plus_plus.head_lr: 5e-5}}
