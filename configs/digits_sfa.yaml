# Digits-DG with the SFA paper's network and settings.
method: sfa_a
data: {root: data/digits_dg, target: mnist_m, split: official, pixels: plain, image_size: 32, batch_per_domain: 14}
augment: {crop: false, flip: 0, jitter: 0, gray: 0}
model: {name: digits_cnn, pretrained: false, freeze_bn: false, feature_scale: 8}
train: {steps: 6000, eval_every: 200}
optim: {name: sgd, lr: 0.01, backbone_lr_scale: 1, momentum: 0.9, weight_decay: 5e-4}
sfa: {gamma: 3, update_every: 8, warmup: 500}
dcaug: {domain_lr: 1e-3} # not in the paper: the domain classifier uses Adam, which SGD's rate does not suit

rows:
  # The adaptive variant trains its features at twice the rate.
  - when: {sfa.adaptive: true}
    set: {optim.backbone_lr_scale: 2}
  # The paper's ERM does not normalise its feature.
  - when: {method: erm}
    set: {model.feature_scale: null}
