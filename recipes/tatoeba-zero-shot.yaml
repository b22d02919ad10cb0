# A back-translation phase for the model of tatoeba.yaml. Pass that model as --finetune-from-model.
arch: mmnmt_small
encoder-layers: 3
decoder-layers: 2
width: 192
feed-forward-width: 768
heads: 6
dropout: 0

sampling-temperature: 5
seed: 2  # a different data order from the first run
tokens-per-update: 4k
targets-per-update: 24
max-tokens: 4096
max-update: 750

backtranslation-start: 0
backtranslation-share: 0.3
backtranslation-languages: deu,fra,ita,nld,por,rus,spa,tur

optimizer: muon
lr: 1e-3
adamw-lr-scale: 1.5
muon-momentum: 0.9
adam-betas: (0.85, 0.99)
weight-decay: 0.05
lr-scheduler: polynomial_decay
warmup-updates: 30

valid-sentences: 3000
validate-interval: 1000
save-interval: 1000
save-interval-updates: 375
keep-interval-updates: 2
no-epoch-checkpoints: true
best-checkpoint-metric: chrf_zero_shot
log-format: simple
log-interval: 50
