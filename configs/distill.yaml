# What `fastdg distill RUN` trains. It adds distill.teacher, distill.unlabelled and that run's own data keys.
base: auto
data: {sampling: images, batch_per_domain: 32}
model: {name: mobilenetv3_large_100.ra_in1k, tune: all, head: linear, freeze_bn: false}
probe: {enabled: false}
distill: {answers: auto}
# Only the last step is evaluated. Source validation cannot see what the student learns about other domains.
train: {eval_every: 1000000000}
optim: {lr: 5e-4}
