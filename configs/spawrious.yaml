# Spawrious as DomainBed defines it, with its default settings. data.layout chooses among the six benchmarks.
method: erm
data: {root: data/spawrious224, layout: spawrious_o2o_easy, target: Test, pixels: plain, image_size: 224, batch_per_domain: 32}
augment: {crop: false}
model: {name: resnet50.tv_in1k, pretrained: true, freeze_bn: true}
train: {steps: 5001, eval_every: 100}
optim: {name: adam, lr: 5e-5}
rows:
  - {when: {method: erm++}, set: {model.name: resnet50.ram_in1k, model.freeze_bn: false}}
