# SFA's table 3: PACS with ResNet-18.
configs: [pacs_sfa]
grid: {seed: [0, 1, 2]}
arms:
  - name: erm
    grid: {method: erm}
    published: {pacs_sfa: 79.1}
  - name: sfa_s
    grid: {method: sfa_s}
    published: {pacs_sfa: 81.0}
  - name: sfa_a
    grid: {method: sfa_a}
    published: {pacs_sfa: 81.7}
