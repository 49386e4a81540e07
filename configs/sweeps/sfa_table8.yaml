# SFA's table 8: each set of noise terms, on Digits-DG.
configs: [digits_sfa]
grid: {seed: [0, 1, 2]}
arms:
  - name: erm
    grid: {method: erm}
    published: {digits_sfa: 73.7}
  - name: beta
    grid: {method: sfa_s, sfa.alpha: false}
    published: {digits_sfa: 77.0}
  - name: xi
    grid: {method: sfa_a, sfa.alpha: false, sfa.beta: false}
    published: {digits_sfa: 77.3}
  - name: alpha
    grid: {method: sfa_s, sfa.beta: false}
    published: {digits_sfa: 78.3}
  - name: alpha + beta
    grid: {method: sfa_s}
    published: {digits_sfa: 79.2}
  - name: alpha + xi
    grid: {method: sfa_a, sfa.beta: false}
    published: {digits_sfa: 79.3}
  - name: alpha + beta + xi
    grid: {method: sfa_a}
    published: {digits_sfa: 79.6}
