# DCAug's table 1: augmentation policies and their search spaces, out of domain.
configs: [pacs, vlcs, officehome, terraincognita, domainnet]
grid: {seed: [0, 1, 2]}
arms:
  - name: erm
    grid: {method: erm}
    published: {pacs: 84.2, vlcs: 77.3, officehome: 67.6, terraincognita: 47.8, domainnet: 44.0}
  - name: randaugment
    grid: {method: randaugment}
    published: {pacs: 86.1, vlcs: 78.7, officehome: 67.8, terraincognita: 44.7, domainnet: 44.0}
  - name: trivial_wide
    grid: {method: trivial_wide}
    published: {pacs: 85.5, vlcs: 78.6, officehome: 68.0, terraincognita: 47.8, domainnet: 43.8}
  - name: autoaugment
    grid: {method: autoaugment}
    published: {pacs: 85.8, vlcs: 78.7, officehome: 68.4, terraincognita: 48.0, domainnet: 43.7}
  - name: trivial_wider
    grid: {method: trivial_wider}
    published: {pacs: 85.6, vlcs: 78.6, officehome: 68.9, terraincognita: 48.3, domainnet: 43.7}
