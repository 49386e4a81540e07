# SFA's table 5: the distribution of the noise, with β alone, on Digits-DG.
configs: [digits_sfa]
grid: {seed: [0, 1, 2]}
arms:
  - name: erm
    grid: {method: erm}
    published: {digits_sfa: 73.7}
  - name: uniform beta
    grid: {method: sfa_s, sfa.alpha: false, sfa.distribution: uniform}
    published: {digits_sfa: 76.2}
  - name: laplace beta
    grid: {method: sfa_s, sfa.alpha: false, sfa.distribution: laplace}
    published: {digits_sfa: 76.8}
  - name: normal beta
    grid: {method: sfa_s, sfa.alpha: false, sfa.distribution: normal}
    published: {digits_sfa: 77.0}
