# DCAug's table 2: the baselines and its three variants, out of domain, with λ chosen by source validation.
# The paper quotes its baselines' figures from others' searches over settings, so those do not stand beside ours.
configs: [pacs, vlcs, officehome, terraincognita, domainnet]
grid: {seed: [0, 1, 2]}
arms:
  - name: erm
    grid: {method: erm}
    published: {pacs: 84.2, vlcs: 77.3, officehome: 67.6, terraincognita: 47.8, domainnet: 44.0}
  - {name: mmd, grid: {method: mmd}}
  - {name: irm, grid: {method: irm}}
  - {name: groupdro, grid: {method: groupdro}}
  - {name: dann, grid: {method: dann}}
  - {name: coral, grid: {method: coral}}
  - {name: mdsdi, grid: {method: mdsdi}}
  - {name: ddaig, grid: {method: ddaig}}
  - {name: mixstyle, grid: {method: mixstyle}}
  - {name: rsc, grid: {method: rsc}}
  - {name: mixup, grid: {method: mixup}}
  - {name: sagnet, grid: {method: sagnet}}
  - name: dcaug_domain
    grid: {method: dcaug_domain, dcaug.lam: [0.2, 0.5, 0.8]}
    published: {pacs: 86.1, vlcs: 78.9, officehome: 68.8, terraincognita: 48.7, domainnet: 43.7}
  - name: dcaug_label
    grid: {method: dcaug_label, dcaug.lam: [0.2, 0.5, 0.8]}
    published: {pacs: 86.1, vlcs: 78.6, officehome: 68.3, terraincognita: 49.3, domainnet: 43.8}
  - name: teach_dcaug
    grid: {method: teach_dcaug, dcaug.lam: [0.2, 0.5, 0.8]}
    published: {pacs: 88.4, vlcs: 78.8, officehome: 70.4, terraincognita: 51.1, domainnet: 46.4}
