# What `fastdg sweep --trials N` draws.
#
# A run draws only the keys that it uses, so a method's own keys need no `when`. A later entry replaces an earlier
# one's distribution, and `null` takes a key out. In `when`, a list means any of its values, and data.root is the
# folder's name. `source` is DomainBed, or fastdg for ranges of our own.
spaces:
  - source: DomainBed
    draw:
      optim.lr: loguniform(1e-5, 3.16227766017e-4) # 10^-3.5
      optim.weight_decay: loguniform(1e-6, 1e-2)
      model.dropout: choice(0, 0.1, 0.5)
      data.batch_per_domain: loguniform(8, 45.2548339959) # 2^5.5
      coral.gamma: loguniform(0.1, 10)
      mmd.gamma: loguniform(0.1, 10)
      irm.lam: loguniform(0.1, 1e5)
      irm.anneal: loguniform(1, 9999)
      vrex.lam: loguniform(0.1, 1e5)
      vrex.anneal: loguniform(1, 9999)
      groupdro.eta: loguniform(1e-3, 0.1)
      dann.lam: loguniform(0.01, 100)
      dann.width: loguniform(64, 1023)
      dann.depth: choice(3, 4, 5)
      dann.dropout: choice(0, 0.1, 0.5)
      dann.discriminator_steps: loguniform(1, 7)
      dann.lr: loguniform(1e-5, 3.16227766017e-4)
      dann.weight_decay: loguniform(1e-6, 1e-2)
      mixup.alpha: loguniform(0.1, 10)
      rsc.feature_drop: uniform(0, 0.5)
      rsc.batch_drop: uniform(0, 0.5)
      sagnet.lam: loguniform(0.01, 10)
      mldg.beta: loguniform(0.1, 10)
      cdann.lam: loguniform(0.01, 100)
      cdann.width: loguniform(64, 1023)
      cdann.depth: choice(3, 4, 5)
      cdann.dropout: choice(0, 0.1, 0.5)
      cdann.discriminator_steps: loguniform(1, 7)
      cdann.lr: loguniform(1e-5, 3.16227766017e-4)
      cdann.weight_decay: loguniform(1e-6, 1e-2)
      erm_plus_plus.head_lr: loguniform(1e-5, 3.16227766017e-4)
  - source: DomainBed
    when: {objective.name: [dann, cdann]}
    draw:
      optim.beta1: choice(0, 0.5)
  - source: DomainBed
    when: {data.root: [domain_net, DomainNet, domainnet]}
    draw:
      data.batch_per_domain: loguniform(8, 31)
  - source: DomainBed # its ranges for the MNIST sets, whose small network has no dropout
    when: {model.name: [digits_cnn, mnist_cnn, mnist_cnn_red_green]}
    draw:
      optim.lr: loguniform(3.16227766017e-5, 3.16227766017e-3) # 10^-4.5 to 10^-2.5
      dann.lr: loguniform(3.16227766017e-5, 3.16227766017e-3)
      cdann.lr: loguniform(3.16227766017e-5, 3.16227766017e-3)
      optim.weight_decay: null
      model.dropout: null
      data.batch_per_domain: loguniform(8, 511)

  - source: fastdg
    draw:
      dcaug.lam: choice(0.2, 0.5, 0.8) # the DCAug paper's grid
      sfa.sigma: loguniform(0.1, 10)
      sfa.gamma: loguniform(0.3, 3)
      mixstyle.p: uniform(0.25, 1)
      mixstyle.alpha: loguniform(0.05, 0.5)
      swad.ratio: uniform(1.1, 1.5)
      sam.rho: loguniform(0.01, 0.1)
      sam.alpha: loguniform(1e-4, 1e-2)
      miro.lam: loguniform(0.01, 1)
      wise.alpha: uniform(0.2, 0.8)
      ddaig.lam: uniform(0.1, 0.7)
      ddaig.alpha: uniform(0.25, 0.75)
      crossgrad.eps: loguniform(0.1, 10)
      crossgrad.alpha: uniform(0.25, 0.75)
      l2a_ot.domain: loguniform(0.3, 3)
      l2a_ot.cycle: loguniform(3, 30)
      jigen.weight: uniform(0.1, 1)
      jigen.ordered: uniform(0.5, 0.95)
      eisnet.weight: uniform(0.1, 1)
      eisnet.triplet: uniform(0.1, 1)
      epi_fcr.features: loguniform(0.5, 8)
      epi_fcr.classifier: loguniform(0.01, 1)
      epi_fcr.random: loguniform(0.01, 1)
      masf.local: loguniform(5e-4, 0.05)
      metareg.lr: loguniform(1e-6, 1e-4)
      ccsa.alpha: loguniform(0.01, 0.5)
      mmd_aae.mmd: loguniform(0.01, 1)
      mmd_aae.reconstruction: loguniform(0.01, 1)
      mmd_aae.adversary: loguniform(0.01, 1)
  - source: fastdg
    when: {augment.policy: randaugment}
    draw:
      augment.num_ops: choice(1, 2, 3)
      augment.magnitude: uniform(3, 15)
  - source: fastdg # WILDS's runs are so many epochs long, which holds only at their own batch
    when: {data.layout: [camelyon17, iwildcam, fmow, rxrx1]}
    draw:
      data.batch_per_domain: null
  - source: fastdg # DomainBed's rates are for Adam
    when: {optim.name: sgd}
    draw:
      optim.lr: loguniform(1e-4, 3e-2)
      dann.lr: loguniform(1e-4, 3e-2)
      cdann.lr: loguniform(1e-4, 3e-2)

# `--space swad` tries all of these on the first seed, as SWAD's authors do.
swad:
  data.batch_per_domain: [32]
  optim.lr: [1e-5, 3e-5, 5e-5]
  model.dropout: [0, 0.1, 0.5]
  optim.weight_decay: [1e-4, 1e-6]

# DomainBed seeds each draw with its own name for the key. With that name here, a trial gets DomainBed's very value.
# The keys that every method has are in config/domainbed.
names_in_domainbed:
  coral.gamma: mmd_gamma
  mmd.gamma: mmd_gamma
  irm.lam: irm_lambda
  irm.anneal: irm_penalty_anneal_iters
  vrex.lam: vrex_lambda
  vrex.anneal: vrex_penalty_anneal_iters
  groupdro.eta: groupdro_eta
  dann.lam: lambda
  dann.width: mlp_width
  dann.depth: mlp_depth
  dann.dropout: mlp_dropout
  dann.discriminator_steps: d_steps_per_g_step
  dann.lr: lr_d
  dann.weight_decay: weight_decay_d
  mixup.alpha: mixup_alpha
  rsc.feature_drop: rsc_f_drop_factor
  rsc.batch_drop: rsc_b_drop_factor
  sagnet.lam: sag_w_adv
  mldg.beta: mldg_beta
  cdann.lam: lambda
  cdann.width: mlp_width
  cdann.depth: mlp_depth
  cdann.dropout: mlp_dropout
  cdann.discriminator_steps: d_steps_per_g_step
  cdann.lr: lr_d
  cdann.weight_decay: weight_decay_d
  erm_plus_plus.head_lr: linear_lr
