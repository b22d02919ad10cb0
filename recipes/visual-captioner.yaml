# One image captioning model for all languages. Requires --features, and a pre-trained model as --finetune-from-model.
arch: mmnmt_small
no-language-norm: true  # both languages must share one encoder representation
no-language-projection: true
objectives: captions
seed: 2  # a different data order from the earlier stage

optimizer: muon
lr: 2e-3
lr-scheduler: polynomial_decay
warmup-updates: 200
dropout: 0.1
tokens-per-update: 2k
max-tokens: 2048
targets-per-update: 4
max-update: 2000

valid-sentences: 1000
validate-interval: 1000
save-interval: 1000
save-interval-updates: 500
keep-interval-updates: 1
no-epoch-checkpoints: true
best-checkpoint-metric: loss_captions
log-format: simple
log-interval: 50
