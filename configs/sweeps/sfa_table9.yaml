# SFA's table 9: SFA-A added to two other methods, on PACS with ResNet-18.
# The paper ran those methods' own code, with its own schedules. Here all four rows have the SFA paper's settings.
# SFA-A brings its normalised feature and doubled backbone rate with it, so a gain is not the noise's alone.
configs: [pacs_sfa]
grid: {seed: [0, 1, 2]}
arms:
  - {name: eisnet, grid: {method: eisnet}}
  - {name: eisnet + sfa_a, grid: {method: sfa_a, objective.name: eisnet}}
  - {name: ddaig, grid: {method: ddaig}}
  - {name: ddaig + sfa_a, grid: {method: sfa_a, objective.name: ddaig}}
