# DomainNet under the DomainBed protocol, as the DCAug paper uses it.
method: teach_dcaug
data: {root: data/domain_net, target: clipart, pixels: plain, image_size: 224, batch_per_domain: 32}
model: {name: resnet50.tv_in1k, pretrained: true, freeze_bn: true}
train: {steps: 15000, eval_every: 1000}
optim: {name: adam, lr: 5e-5}
teacher: {decay: 0.999}

rows:
  # The authors' settings for each target.
  - when: {data.target: clipart}
    set: {optim.lr: 3e-5, model.dropout: 0.1, optim.weight_decay: 1e-4, dcaug.lam: 0.8}
  - when: {data.target: infograph}
    set: {optim.lr: 3e-5, model.dropout: 0.1, optim.weight_decay: 1e-4, dcaug.lam: 0.8}
  - when: {data.target: painting}
    set: {optim.lr: 3e-5, model.dropout: 0.1, optim.weight_decay: 1e-6, dcaug.lam: 0.8}
  - when: {data.target: quickdraw}
    set: {optim.lr: 3e-5, model.dropout: 0.1, optim.weight_decay: 1e-6, dcaug.lam: 0.5}
  - when: {data.target: real}
    set: {optim.lr: 3e-5, model.dropout: 0.1, optim.weight_decay: 1e-6, dcaug.lam: 0.8}
  - when: {data.target: sketch}
    set: {optim.lr: 3e-5, model.dropout: 0.1, optim.weight_decay: 1e-6, dcaug.lam: 0.5}
  # Where the domain reward has another λ.
  - when: {data.target: painting, dcaug.reward: domain}
    set: {dcaug.lam: 0.5}
  - when: {data.target: quickdraw, dcaug.reward: domain}
    set: {dcaug.lam: 0.8}
  - when: {data.target: sketch, dcaug.reward: domain}
    set: {dcaug.lam: 0.8}
  # The other papers' methods have DomainBed's defaults.
  - when: {method: [<baselines>, swad]}
    set: {optim.lr: 5e-5, model.dropout: 0, optim.weight_decay: 0}
  - when: {method: mdsdi}
    set: {model.dropout: 0.5}
  # A run that began before a `new` row was added resumes without it.
  - when: {method: [sam, miro, erm++]}
    set: {optim.lr: 5e-5, model.dropout: 0, optim.weight_decay: 0}
    new: true
  # Their authors' own settings. MIRO has the defaults when it is combined with SWAD.
  - when: {method: miro, swad.enabled: false}
    set: {optim.lr: 3e-5, model.dropout: 0.1, optim.weight_decay: 0}
    new: true
  - when: {method: sagm}
    set: {optim.lr: 3e-5, model.dropout: 0.5, optim.weight_decay: 1e-6}
    new: true
  - when: {sam.kind: sagm}
    set: {sam.alpha: 5e-4}
    new: true
  - when: {method: erm++}
    set: {model.name: resnet50.ram_in1k, model.freeze_bn: false, train.steps: 60000}
  - when: {swad.enabled: true}
    set: {train.eval_every: 500}
