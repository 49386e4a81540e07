# What the papers leave open, and a candidate for the config custom, at the settings of digits4_methods.
configs: [digits_sfa]
grid:
  seed: [0, 1, 2]
  train.steps: 1000
  train.eval_every: 100
  sfa.warmup: 80
  teacher.decay: 0.99
arms:
  - {name: teach_dcaug + MixStyle, grid: {method: teach_dcaug, objective.name: mixstyle}}
  - {name: teach_dcaug per batch, grid: {method: teach_dcaug, dcaug.per_sample: false}}
  - {name: teach_dcaug at λ 0.8, grid: {method: teach_dcaug, dcaug.lam: 0.8}}
