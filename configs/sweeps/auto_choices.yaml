# The candidates for the config auto. Give data.root, and two of its four domains as data.target.
configs: [auto]
grid:
  model.name: vit_small_patch14_dinov2.lvd142m
  model.tune: last:4
  data.image_size: 84
  data.backend: torch
  train.minutes: "null"
  train.steps: 120
  train.eval_every: 120
  optim.lr: 3e-5
  probe.l2: 1e-4
arms:
  - {name: probe, grid: {model.tune: head, train.steps: 0, probe.l2: [1e-2, 1e-3, 1e-4]}}
  - {name: last 4 blocks, grid: {optim.lr: [1e-5, 3e-5, 1e-4], probe.l2: [1e-2, 1e-3, 1e-4]}}
  - {name: erm, grid: {method: erm}}
  - {name: teach_dcaug_sfa, grid: {method: teach_dcaug_sfa, train.steps: 46, teacher.decay: 0.78, sfa.update_every: 4}}
  - {name: WiSE-FT, grid: {wise.enabled: true, optim.lr: 1e-4}}
  - {name: last 8 blocks, grid: {model.tune: "last:8", train.steps: 86}}
  - {name: all blocks, grid: {model.tune: all, optim.lr: 1e-5}}
  - {name: LoRA in 4 blocks, grid: {model.tune: "lora:4", optim.lr: 2e-3}}
  - {name: LoRA in all blocks, grid: {model.tune: lora, optim.lr: 1e-3}}
