# PACS at a size that two CPU cores can train. Every method has the same settings, and none was tuned on PACS.
configs: [pacs]
grid:
  seed: 0
  model.name: resnet18.a1_in1k
  model.dropout: 0.1
  data.image_size: 64
  data.batch_per_domain: 8
  train.steps: 300
  train.eval_every: 100
  optim.lr: 5e-3
  optim.backbone_lr_scale: 0.1
  optim.weight_decay: 1e-6
  dcaug.lam: 0.5
  teacher.decay: auto
  sfa.warmup: auto
arms:
  - {name: erm, grid: {method: erm}}
  - {name: erm + EMA, grid: {method: erm, teacher.final: true}}
  - {name: teach_dcaug, grid: {method: teach_dcaug}}
  - {name: sfa_a, grid: {method: sfa_a}}
  - {name: teach_dcaug_sfa, grid: {method: teach_dcaug_sfa}}
  - {name: sfa_a at scale 8, grid: {method: sfa_a, model.feature_scale: 8}}
  - {name: teach_dcaug_sfa at scale 8, grid: {method: teach_dcaug_sfa, model.feature_scale: 8}}
  - {name: erm at scale 8, grid: {method: erm, model.feature_scale: 8}}
  - {name: teach_dcaug per batch, grid: {method: teach_dcaug, dcaug.per_sample: false}}
