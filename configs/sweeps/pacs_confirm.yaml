# What pacs_small chose for custom, against ERM and each paper's method alone, on seeds that took no part in the choice.
configs: [pacs]
grid:
  seed: [1, 2]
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
  - {name: teach_dcaug, grid: {method: teach_dcaug}}
  - {name: sfa_a at scale 8, grid: {method: sfa_a, model.feature_scale: 8}}
  - {name: teach_dcaug_sfa at scale 8, grid: {method: teach_dcaug_sfa, model.feature_scale: 8}}
