# Synthetic digits in four styles, drawn on first use. No download, and about 90 seconds on two cores.
method: teach_dcaug_sfa
data: {root: "synthetic:digits", target: collage, image_size: 32, batch_per_domain: 14}
augment: {crop: false, flip: 0} # a mirrored digit is not that digit
model: {name: digits_cnn, pretrained: false, feature_scale: 8}
train: {steps: 600, eval_every: 100, compile: false} # too short to repay compiling
optim: {name: adam, lr: 1e-3}
teacher: {decay: 0.98}
sfa: {warmup: 150, update_every: 8}
rows:
  # ERM++'s own warm-up would take most of so short a run, and random features do not need one.
  - {when: {method: erm++}, set: {train.head_warmup: 0, erm_plus_plus.average_from: 300}}
