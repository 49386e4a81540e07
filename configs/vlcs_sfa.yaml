# VLCS with the SFA paper's network and settings.
method: sfa_a
data: {root: data/VLCS, target: Caltech101, split: official, pixels: plain, image_size: 224, batch_per_domain: 14}
model: {name: alexnet, pretrained: true, freeze_bn: false, feature_scale: 8}
train: {steps: 4000, eval_every: 200}
optim: {name: sgd, lr: 0.0002, backbone_lr_scale: 0.5, momentum: 0.9, weight_decay: 5e-4}
sfa: {gamma: 1, update_every: 20, warmup: 500}
dcaug: {domain_lr: 5e-5} # not in the paper: the domain classifier uses Adam, which SGD's rate does not suit

rows:
  # The adaptive variant trains its features at twice the rate.
  - when: {sfa.adaptive: true}
    set: {optim.backbone_lr_scale: 1}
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
  # JiGen's own settings for AlexNet.
  - when: {objective.name: jigen}
    set: {jigen.weight: 0.9, jigen.ordered: 0.7}
