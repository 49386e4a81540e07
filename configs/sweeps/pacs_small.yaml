# PACS at a size that two CPU cores can train. Every method has the same settings, fixed before any run.
configs: [pacs]
grid:
  seed: 0
  model.name: resnet18.a1_in1k
  model.dropout: 0.1
  data.image_size: 64
  data.batch_per_domain: 8
  train.steps: 200
  train.eval_every: 100
  train.log_every: 20
  optim.lr: 2e-4
  optim.weight_decay: 1e-6
  dcaug.lam: 0.5
  teacher.decay: 0.95
  sfa.warmup: 20
arms:
  - {name: erm, grid: {method: erm}}
  - {name: teach_dcaug, grid: {method: teach_dcaug}}
  - {name: sfa_a, grid: {method: sfa_a}}
  - {name: sfa_a at scale 8, grid: {method: sfa_a, model.feature_scale: 8}}
  - {name: sfa_a at scale 32, grid: {method: sfa_a, model.feature_scale: 32}}
