# Pre-training on monolingual text, by MASS (Song et al. 2019) and denoising. The first stage of visual.sh.
arch: mmnmt_small
no-language-norm: true  # both languages must share one encoder representation
no-language-projection: true
objectives: mass,denoising

optimizer: muon
lr: 3e-3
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
best-checkpoint-metric: loss_mass
log-format: simple
log-interval: 50
