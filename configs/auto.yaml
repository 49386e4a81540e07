# The recommended recipe for your own images, as ROOT/<domain>/<class>/* or in any other layout of docs/data.md:
#   fastdg train auto data.root=ROOT
# Add data.target=DOMAIN to hold one domain out and measure on it, and train.minutes=30 to give it more time.
# docs/tuning.md says what each `auto` becomes.
method: trivial_wider
data: {target: null, split: auto, copies: auto, holdout: auto, image_size: 224, batch_per_domain: auto, balance: auto, added: auto}
augment: {flip: auto, jitter: auto, gray: auto, exclude: auto}
model: {name: auto, pretrained: true, tune: auto, head: auto}
probe: {enabled: true, images: auto, views: auto}
train: {minutes: 10, steps: auto, eval_every: auto, log_every: 20, select_by: auto, full_weight_at: auto}
optim: {name: adamw, lr: auto, schedule: cosine, warmup: auto}
teacher: {decay: auto}
sfa: {warmup: auto}
