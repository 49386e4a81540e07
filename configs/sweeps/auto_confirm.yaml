# The config auto beside its probe and beside other methods, each with the same time. Give data.root.
configs: [auto]
grid:
  seed: [0, 1, 2]
arms:
  - {name: probe, grid: {model.name: vit_small_patch14_dinov2.lvd142m, model.tune: head, probe.images: "null"}}
  - {name: auto, grid: {method: trivial_wider}}
  - {name: erm, grid: {method: erm}}
  - {name: teach_dcaug_sfa, grid: {method: teach_dcaug_sfa}}
