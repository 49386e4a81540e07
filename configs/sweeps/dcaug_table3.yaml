# DCAug's table 3: in-domain accuracy. In a folder with tables 1 and 2, it needs no further run.
configs: [pacs, vlcs, officehome, terraincognita, domainnet]
grid: {seed: [0, 1, 2]}
arms:
  - name: autoaugment
    grid: {method: autoaugment}
    published_in_domain: {pacs: 97.3, vlcs: 87.0, officehome: 82.9, terraincognita: 90.1, domainnet: 62.2}
  - name: trivial_wider
    grid: {method: trivial_wider}
    published_in_domain: {pacs: 97.6, vlcs: 87.2, officehome: 83.4, terraincognita: 89.7, domainnet: 62.0}
  - name: randaugment
    grid: {method: randaugment}
    published_in_domain: {pacs: 97.3, vlcs: 87.1, officehome: 82.8, terraincognita: 91.2, domainnet: 62.4}
  - name: trivial_wide
    grid: {method: trivial_wide}
    published_in_domain: {pacs: 97.6, vlcs: 87.2, officehome: 83.8, terraincognita: 90.9, domainnet: 62.7}
  - name: dcaug_domain
    grid: {method: dcaug_domain, dcaug.lam: [0.2, 0.5, 0.8]}
    published_in_domain: {pacs: 97.5, vlcs: 87.1, officehome: 83.5, terraincognita: 91.6, domainnet: 62.8}
  - name: dcaug_label
    grid: {method: dcaug_label, dcaug.lam: [0.2, 0.5, 0.8]}
    published_in_domain: {pacs: 97.6, vlcs: 87.3, officehome: 83.4, terraincognita: 91.3, domainnet: 62.8}
  - name: teach_dcaug
    grid: {method: teach_dcaug, dcaug.lam: [0.2, 0.5, 0.8]}
    published_in_domain: {pacs: 98.1, vlcs: 87.5, officehome: 84.1, terraincognita: 92.5, domainnet: 65.6}
