# SFA's table 7: the strength of the noise, on Digits-DG.
configs: [digits_sfa]
grid: {seed: [0, 1, 2]}
arms:
  - name: erm
    grid: {method: erm}
    published: {digits_sfa: 73.7}
  - name: sigma 0.01
    grid: {method: sfa_s, sfa.sigma: 0.01}
    published: {digits_sfa: 78.6}
  - name: sigma 0.1
    grid: {method: sfa_s, sfa.sigma: 0.1}
    published: {digits_sfa: 78.9}
  - name: sigma 1
    grid: {method: sfa_s, sfa.sigma: 1}
    published: {digits_sfa: 79.2}
  - name: sigma 10
    grid: {method: sfa_s, sfa.sigma: 10}
    published: {digits_sfa: 78.3}
  - name: sigma 100
    grid: {method: sfa_s, sfa.sigma: 100}
    published: {digits_sfa: 78.3}
  - name: sigma 1000
    grid: {method: sfa_s, sfa.sigma: 1000}
    published: {digits_sfa: 78.2}
