# SFA's table 4: VLCS with AlexNet.
configs: [vlcs_sfa]
grid: {seed: [0, 1, 2]}
arms:
  - name: erm
    grid: {method: erm}
    published: {vlcs_sfa: 72.7}
  - name: sfa_s
    grid: {method: sfa_s}
    published: {vlcs_sfa: 73.5}
  - name: sfa_a
    grid: {method: sfa_a}
    published: {vlcs_sfa: 74.0}
