# Your own images, as ROOT/<domain>/<class>/* or in any other layout of docs/data.md:
#   fastdg train custom data.root=ROOT
# Add data.target=DOMAIN to hold one domain out and measure on it.
method: teach_dcaug
data: {target: null, split: official, image_size: 224, batch_per_domain: 32}
model: {name: resnet50.a1_in1k, pretrained: true, freeze_bn: true, dropout: 0.1}
train: {steps: auto, eval_every: auto}
optim: {name: adam, lr: 5e-5, weight_decay: 1e-6}
teacher: {decay: auto}
sfa: {warmup: auto}
