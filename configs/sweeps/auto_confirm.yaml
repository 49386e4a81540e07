# The config auto beside a plain probe, and beside tuning with each method for the same time. Give data.root.
configs: [auto]
grid:
  seed: [0, 1, 2]
arms:
  - {name: auto, grid: {method: trivial_wider}}
  - {name: probe, grid: {model.tune: head, train.minutes: "null"}}
  - {name: wider views, grid: {model.tune: "last:4"}}
  - {name: erm, grid: {method: erm}}
  - {name: DCAug, grid: {method: teach_dcaug, dcaug.per_sample: false}}
  - {name: SFA, grid: {sfa.enabled: true, sfa.adaptive: true, sfa.update_every: 4}}
  - {name: teach_dcaug_sfa, grid: {method: teach_dcaug_sfa}}
