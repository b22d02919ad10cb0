# Unsupervised translation by visual pivoting, with all four losses (after Huang et al. 2020).
# The last stage of visual.sh.
# Requires --features, --captions, and a pre-trained model as --finetune-from-model.
arch: mmnmt_small
no-language-norm: true  # both languages must share one encoder representation
no-language-projection: true
objectives: backtranslation,denoising
vse-weight: 1
cbt-weight: 1
cpt-weight: 1
cpt-epochs: 10
seed: 3  # a different data order from the earlier stages

optimizer: muon
lr: 2e-3
lr-scheduler: polynomial_decay
warmup-updates: 200
dropout: 0.1
tokens-per-update: 2k
max-tokens: 2048
targets-per-update: 4
max-update: 6000

valid-sentences: 1000
validate-interval: 1000
save-interval: 1000
save-interval-updates: 500
keep-interval-updates: 1
no-epoch-checkpoints: true
best-checkpoint-metric: bleu_round_trip
log-format: simple
log-interval: 50
