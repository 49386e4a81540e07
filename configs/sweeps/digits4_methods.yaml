# Both papers' methods and their controls on the development set, at a sixth of SFA's 6,000 steps.
configs: [digits_sfa]
grid:
  seed: [0, 1, 2]
  train.steps: 1000
  train.eval_every: 100
  sfa.warmup: 80
  teacher.decay: 0.99
arms:
  - {name: erm, grid: {method: erm}}
  - {name: erm + EMA, grid: {method: erm, teacher.final: true}}
  - {name: erm + normalisation, grid: {method: erm, model.feature_scale: 8}}
  - {name: trivial_wider, grid: {method: trivial_wider}}
  - {name: dcaug_label, grid: {method: dcaug_label}}
  - {name: dcaug_domain, grid: {method: dcaug_domain}}
  - {name: teach_dcaug, grid: {method: teach_dcaug}}
  - {name: sfa_s, grid: {method: sfa_s}}
  - {name: sfa_a, grid: {method: sfa_a}}
  - {name: teach_dcaug_sfa, grid: {method: teach_dcaug_sfa}}
