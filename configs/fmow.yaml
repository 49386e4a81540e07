# FMoW with WILDS's split and settings. docs/wilds.md lists what differs from WILDS's own code.
method: erm
data:
  root: data/fmow_v1.1
  layout: fmow
  split: official
  target: test
  pixels: plain
  strict: true
  image_size: 224
  batch_per_domain: 3 # of each of 11 years, for a method that needs them all in every step
augment: {crop: false, flip: 0, jitter: 0, gray: 0}
model: {name: densenet121.tv_in1k, pretrained: true, freeze_bn: false}
train: {steps: 144120, eval_every: 2402, select_by: worst_region} # 60 epochs
optim: {name: adam, lr: 1e-4, weight_decay: 0, schedule: step, step_size: 2402, step_factor: 0.96}
coral: {gamma: 0.1}
irm: {lam: 1}

rows:
  # WILDS shuffles all the images together, or for a method that compares domains, draws a few of those.
  - when: {objective.name: [erm, <sampling:any>], dcaug.reward: [none, label]}
    set: {data.sampling: images, data.batch_per_domain: 32}
  - when: {objective.name: [<sampling:by_domain>], dcaug.reward: [none, label]}
    set: {data.domains_per_step: 8, data.batch_per_domain: 4}
  # WILDS's validation set only selects, so nothing may be retrained on it.
  - when: {method: erm++}
    set: {train.retrain: false}
