# SFA's table 2: Digits-DG.
# The paper quotes the other methods' figures from their own papers, with other settings, so those do not stand beside ours.
configs: [digits_sfa]
grid: {seed: [0, 1, 2]}
arms:
  - name: erm
    grid: {method: erm}
    published: {digits_sfa: 73.7}
  - {name: ccsa, grid: {method: ccsa}}
  - {name: mmd_aae, grid: {method: mmd_aae}}
  - {name: jigen, grid: {method: jigen}}
  - {name: crossgrad, grid: {method: crossgrad}}
  - {name: ddaig, grid: {method: ddaig}}
  - {name: l2a_ot, grid: {method: l2a_ot}}
  - name: sfa_s
    grid: {method: sfa_s}
    published: {digits_sfa: 79.2}
  - name: sfa_a
    grid: {method: sfa_a}
    published: {digits_sfa: 79.6}
