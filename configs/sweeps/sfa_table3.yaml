# SFA's table 3: PACS with ResNet-18.
# The paper quotes the other methods' figures from their own papers, with other settings, so those do not stand beside ours.
configs: [pacs_sfa]
grid: {seed: [0, 1, 2]}
arms:
  - name: erm
    grid: {method: erm}
    published: {pacs_sfa: 79.1}
  - {name: dann, grid: {method: dann, model.feature_scale: "null"}}
  - {name: mldg, grid: {method: mldg}}
  - {name: crossgrad, grid: {method: crossgrad}}
  - {name: metareg, grid: {method: metareg}}
  - {name: epi_fcr, grid: {method: epi_fcr}}
  - {name: rsc, grid: {method: rsc, model.feature_scale: "null"}}
  - {name: eisnet, grid: {method: eisnet}}
  - {name: l2a_ot, grid: {method: l2a_ot}}
  - name: sfa_s
    grid: {method: sfa_s}
    published: {pacs_sfa: 81.0}
  - name: sfa_a
    grid: {method: sfa_a}
    published: {pacs_sfa: 81.7}
