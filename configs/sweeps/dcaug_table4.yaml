# DCAug's table 4: the four rewards, on PACS.
configs: [pacs]
grid: {seed: [0, 1, 2]}
arms:
  - name: mixed
    grid: {method: dcaug_label, dcaug.reward: mixed, dcaug.lam: [0.2, 0.5, 0.8]}
    published: {pacs: 81.8}
  - name: mixed_ema
    grid: {method: dcaug_label, dcaug.reward: mixed_ema, dcaug.lam: [0.2, 0.5, 0.8]}
    published: {pacs: 80.1}
  - name: dcaug_label
    grid: {method: dcaug_label, dcaug.lam: [0.2, 0.5, 0.8]}
    published: {pacs: 86.1}
  - name: dcaug_domain
    grid: {method: dcaug_domain, dcaug.lam: [0.2, 0.5, 0.8]}
    published: {pacs: 86.1}
