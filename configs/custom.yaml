# The two papers' recipe, DCAug with SFA, on your own images. The recommended recipe is `auto`.
# ROOT is a folder of <domain>/<class>/*, or has any other layout of docs/data.md:
#   fastdg train custom data.root=ROOT
# Add data.target=DOMAIN to hold one domain out and measure on it. docs/results.md says how this recipe was chosen.
method: teach_dcaug_sfa
data: {target: null, split: official, copies: auto, image_size: 224, batch_per_domain: 32}
augment: {flip: auto, jitter: auto, gray: auto, exclude: auto}
model: {name: resnet50.a1_in1k, pretrained: true, freeze_bn: true, dropout: 0.1, feature_scale: 8}
train: {steps: auto, eval_every: auto}
optim: {name: adam, lr: 2e-3, backbone_lr_scale: auto, weight_decay: 1e-6}
teacher: {decay: auto}
sfa: {warmup: auto}
rows:
  - {when: {data.multilabel: true}, set: {sfa.adaptive: false, train.select_by: mean_average_precision}}
  - {when: {method: erm++}, set: {model.freeze_bn: false}}
