#!/usr/bin/env bash
# Runs the README's commands with the installed mmnmt, outside the checkout. `make test-floor` calls it.
set -euo pipefail
tests_directory=$(realpath "$(dirname "$0")")
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
cd "$work_directory"
export XDG_CACHE_HOME=$work_directory/cache OMP_NUM_THREADS=1

python -c 'import sys, torch; print("Python", sys.version.split()[0], "with torch", torch.__version__)'
PYTHONPATH=$tests_directory/support python -c 'import pathlib, toy; toy.write_corpus(pathlib.Path("corpus"))'
mmnmt --version
mmnmt prepare corpus --out data --vocab-size 440
fairseq-train data --user-dir mmnmt --task mmnmt --arch mmnmt_tiny --criterion mmnmt --save-dir run --dropout 0 \
  --optimizer muon --lr 3e-3 --lr-scheduler inverse_sqrt --warmup-updates 20 --tokens-per-update 512 --max-update 200 \
  --validate-interval 1000 --save-interval 1000 2>train.log || { cat train.log; exit 1; }
echo "small dog sleeps" | mmnmt translate run --to de | grep hund
mmnmt evaluate run corpus --out scores --directions en-de
python -c 'import json; assert json.load(open("scores/scores.json"))["summary"]["supervised_chrf"] > 80'
