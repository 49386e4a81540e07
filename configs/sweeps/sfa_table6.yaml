# SFA's table 6: the layer that gets the noise, on Digits-DG. Layer 2 is the default.
configs: [digits_sfa]
grid: {seed: [0, 1, 2]}
arms:
  - name: erm
    grid: {method: erm}
    published: {digits_sfa: 73.7}
  - name: layer 0
    grid: {method: sfa_s, sfa.layer: blocks.0}
    published: {digits_sfa: 76.8}
  - name: layer 1
    grid: {method: sfa_s, sfa.layer: blocks.1}
    published: {digits_sfa: 78.0}
  - name: layer 2
    grid: {method: sfa_s}
    published: {digits_sfa: 79.2}
  - name: layer 3
    grid: {method: sfa_s, sfa.layer: blocks.3}
    published: {digits_sfa: 78.9}
