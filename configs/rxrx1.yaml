# RxRx1 with WILDS's split and settings. docs/wilds.md lists what differs from WILDS's own code.
method: erm
data:
  root: data/rxrx1_v1.0
  layout: rxrx1
  split: official
  target: test
  pixels: plain
  strict: true
  image_size: 256
  batch_per_domain: 2 # of each of 33 experiments, for a method that needs them all in every step
augment: {crop: false, flip: 0.5, jitter: 0, gray: 0, quarter_turns: true}
model: {name: resnet50.tv_in1k, pretrained: true, freeze_bn: false, standardize: true}
train: {steps: 50850, eval_every: 565, select_by: accuracy} # 90 epochs
optim: {name: adam, lr: 1e-3, weight_decay: 1e-5, schedule: cosine, warmup: 5415}
coral: {gamma: 0.1}
irm: {lam: 1}

rows:
  # WILDS shuffles all the images together, or for a method that compares domains, draws a few of those.
  - when: {objective.name: [erm, <sampling:any>], dcaug.reward: [none, label]}
    set: {data.sampling: images, data.batch_per_domain: 72}
  - when: {objective.name: [<sampling:by_domain>], dcaug.reward: [none, label]}
    set: {data.domains_per_step: 9, data.batch_per_domain: 8}
  # WILDS's validation set only selects, so nothing may be retrained on it.
  - when: {method: erm++}
    set: {train.retrain: false}
