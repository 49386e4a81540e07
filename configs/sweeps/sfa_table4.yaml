# SFA's table 4: VLCS with AlexNet.
# The paper quotes the other methods' figures from their own papers, with other settings, so those do not stand beside ours.
configs: [vlcs_sfa]
grid: {seed: [0, 1, 2]}
arms:
  - name: erm
    grid: {method: erm}
    published: {vlcs_sfa: 72.7}
  - {name: cdann, grid: {method: cdann}}
  - {name: ccsa, grid: {method: ccsa}}
  - {name: mmd_aae, grid: {method: mmd_aae}}
  - {name: mldg, grid: {method: mldg}}
  - {name: epi_fcr, grid: {method: epi_fcr}}
  - {name: jigen, grid: {method: jigen}}
  - {name: masf, grid: {method: masf}}
  - {name: eisnet, grid: {method: eisnet}}
  - name: sfa_s
    grid: {method: sfa_s}
    published: {vlcs_sfa: 73.5}
  - name: sfa_a
    grid: {method: sfa_a}
    published: {vlcs_sfa: 74.0}
