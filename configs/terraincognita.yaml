# TerraIncognita under the DomainBed protocol, as the DCAug paper uses it.
method: teach_dcaug
data: {root: data/terra_incognita, target: location_100, pixels: plain, image_size: 224, batch_per_domain: 32}
model: {name: resnet50.tv_in1k, pretrained: true, freeze_bn: true}
train: {steps: 5000, eval_every: 200}
optim: {name: adam, lr: 5e-5}
teacher: {decay: 0.999}

rows:
  # The authors' settings for each target.
  - when: {data.target: location_100}
    set: {optim.lr: 3e-5, model.dropout: 0.1, optim.weight_decay: 1e-4, dcaug.lam: 0.8}
  - when: {data.target: location_38}
    set: {optim.lr: 5e-5, model.dropout: 0.1, optim.weight_decay: 1e-6, dcaug.lam: 0.8}
  - when: {data.target: location_43}
    set: {optim.lr: 5e-5, model.dropout: 0, optim.weight_decay: 1e-6, dcaug.lam: 0.5}
  - when: {data.target: location_46}
    set: {optim.lr: 5e-5, model.dropout: 0.5, optim.weight_decay: 1e-4, dcaug.lam: 0.8}
  # Where the domain reward has another λ.
  - when: {data.target: location_100, dcaug.reward: domain}
    set: {dcaug.lam: 0.5}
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
    set: {optim.lr: 3e-5, model.dropout: 0, optim.weight_decay: 1e-4}
    new: true
  - when: {method: sagm}
    set: {optim.lr: 1e-5, model.dropout: 0.5, optim.weight_decay: 1e-4, train.eval_every: 100}
    new: true
  - when: {method: erm++}
    set: {model.name: resnet50.ram_in1k, model.freeze_bn: false, train.steps: 20000, train.eval_every: 300}
  - when: {swad.enabled: true}
    set: {train.eval_every: 100}
