# SFA's table 2: Digits-DG.
configs: [digits_sfa]
grid: {seed: [0, 1, 2]}
arms:
  - name: erm
    grid: {method: erm}
    published: {digits_sfa: 73.7}
  - name: sfa_s
    grid: {method: sfa_s}
    published: {digits_sfa: 79.2}
  - name: sfa_a
    grid: {method: sfa_a}
    published: {digits_sfa: 79.6}
