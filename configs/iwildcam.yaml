# iWildCam with WILDS's split and settings. docs/wilds.md lists what differs from WILDS's own code.
method: erm
data:
  root: data/iwildcam_v2.0
  layout: iwildcam
  split: official
  target: test
  pixels: plain
  strict: true
  image_size: 448
  batch_per_domain: 1 # of each of 243 camera traps, for a method that needs them all in every step
augment: {crop: false, flip: 0, jitter: 0, gray: 0}
model: {name: resnet50.tv_in1k, pretrained: true, freeze_bn: false}
train: {steps: 6420, eval_every: 535, select_by: present_macro_f1} # 12 epochs, here and in the rows
optim: {name: adam, lr: 3e-5, weight_decay: 0}
coral: {gamma: 10}
irm: {lam: 1}

rows:
  # WILDS shuffles all the images together, or for a method that compares domains, draws a few of those.
  - when: {objective.name: [erm, <sampling:any>], dcaug.reward: [none, label]}
    set: {data.sampling: images, data.batch_per_domain: 16, train.steps: 97368, train.eval_every: 8114}
  - when: {objective.name: [<sampling:by_domain>], dcaug.reward: [none, label]}
    set: {data.domains_per_step: 2, data.batch_per_domain: 8, train.steps: 97368, train.eval_every: 8114}
  # WILDS's validation set only selects, so nothing may be retrained on it.
  - when: {method: erm++}
    set: {train.retrain: false}
