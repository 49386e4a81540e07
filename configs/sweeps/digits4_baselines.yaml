# The methods that SFA's paper compares with, on the development set, with the settings of digits4_methods.
# As there, the warm-ups and the moving average are shortened with the run.
configs: [digits_sfa]
grid:
  seed: [0, 1, 2]
  train.steps: 1000
  train.eval_every: 100
arms:
  - {name: erm, grid: {method: erm}}
  - {name: ddaig, grid: {method: ddaig}}
  - {name: eisnet, grid: {method: eisnet, eisnet.decay: 0.99}}
  - {name: mdsdi, grid: {method: mdsdi}}
  - {name: crossgrad, grid: {method: crossgrad}}
  - {name: jigen, grid: {method: jigen}}
  - {name: mldg, grid: {method: mldg}}
  # The classifier trains in every other step, so this gives it 1,000.
  - {name: cdann, grid: {method: cdann, train.steps: 2000}}
  - {name: epi_fcr, grid: {method: epi_fcr, epi_fcr.warmup: 170}}
  - {name: masf, grid: {method: masf}}
  # Its judges must have learned something, and ERM needs this long on the digits.
  - {name: l2a_ot, grid: {method: l2a_ot, l2a_ot.warmup: 500}}
  # The classifier trains only after the warm-up, so this gives it 1,000 steps too.
  - {name: metareg, grid: {method: metareg, metareg.warmup: 500, train.steps: 1500}}
  - {name: ccsa, grid: {method: ccsa}}
  - {name: mmd_aae, grid: {method: mmd_aae}}
