# Digits-DG with the SFA paper's network and settings.
method: sfa_a
data: {root: data/digits_dg, target: mnist_m, split: official, pixels: plain, image_size: 32, batch_per_domain: 14}
augment: {crop: false, flip: 0, jitter: 0, gray: 0}
model: {name: digits_cnn, pretrained: false, freeze_bn: false, feature_scale: 8}
train: {steps: 6000, eval_every: 200}
optim: {name: sgd, lr: 0.01, backbone_lr_scale: 1, momentum: 0.9, weight_decay: 5e-4}
sfa: {gamma: 3, update_every: 8, warmup: 500}
dcaug: {domain_lr: 1e-3} # not in the paper: the domain classifier uses Adam, which SGD's rate does not suit

rows:
  # The adaptive variant trains its features at twice the rate.
  - when: {sfa.adaptive: true}
    set: {optim.backbone_lr_scale: 2}
  # The paper's ERM does not normalise its feature.
  - when: {method: erm}
    set: {model.feature_scale: null}
  # Nor do the methods that it compares with, until SFA is added to them.
  - when: {sfa.enabled: false, method: [ddaig, eisnet, mdsdi, crossgrad, jigen, mldg, cdann, epi_fcr, masf, l2a_ot,
        metareg, ccsa, mmd_aae]}
    set: {model.feature_scale: null}
  # Nor does any other paper's method. A run that began before this row was added resumes without it.
  - when: {sfa.enabled: false, method: [<baselines>, swad, sam, sagm, miro, erm++]}
    set: {model.feature_scale: null}
    new: true
  # DDAIG's own settings for digits, and the same width for L2A-OT.
  - when: {objective.name: ddaig}
    set: {ddaig.width: 32, ddaig.warmup: 0}
  - when: {objective.name: l2a_ot}
    set: {l2a_ot.width: 32}
  # Epi-FCR sums its losses over the three sources, and at the full rate it does not converge.
  - when: {objective.name: epi_fcr}
    set: {optim.lr: 0.0033}
  # As in MASF's code, the inner step has the rate of the outer one.
  - when: {objective.name: masf}
    set: {masf.inner_lr: 0.01}
