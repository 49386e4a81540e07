# Camelyon17 with WILDS's split and settings. docs/wilds.md lists what differs from WILDS's own code.
method: erm
data:
  root: data/camelyon17_v1.0
  layout: camelyon17
  split: official
  target: test
  pixels: plain
  strict: true
  image_size: 96
  batch_per_domain: 11 # of each of 3 hospitals, for a method that needs them all in every step
augment: {crop: false, flip: 0, jitter: 0, gray: 0}
model: {name: densenet121.tv_in1k, pretrained: false, freeze_bn: false}
train: {steps: 94520, eval_every: 9452, select_by: accuracy} # 10 epochs
optim: {name: sgd, lr: 1e-3, momentum: 0.9, weight_decay: 0.01}
coral: {gamma: 0.1}
irm: {lam: 1}

rows:
  # WILDS shuffles all the images together, or for a method that compares domains, draws a few of those.
  - when: {objective.name: [erm, <sampling:any>], dcaug.reward: [none, label]}
    set: {data.sampling: images, data.batch_per_domain: 32}
  - when: {objective.name: [<sampling:by_domain>], dcaug.reward: [none, label]}
    set: {data.domains_per_step: 2, data.batch_per_domain: 16}
  # WILDS's validation set only selects, so nothing may be retrained on it.
  - when: {method: erm++}
    set: {train.retrain: false}
