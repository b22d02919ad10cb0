#!/usr/bin/env bash
# Unsupervised translation, from captioned images to a report; docs/images.md describes the directories:
#   visual.sh WORK TEXT FEATURES TESTS [fairseq flags]
# A second invocation skips the completed stages and resumes the interrupted one.
set -euo pipefail
work=${1:?expected a working directory} text=${2:?expected a directory with files such as train.de and train.de.images}
features=${3:?expected the output directory of mmnmt visual features}
tests=${4:?expected a directory with test.de, test.en, test.images}
shift 4
shared_flags=(--data "$work/data" --features "$features" --finetune-from-model "$work/pretrained/checkpoint_best.pt")

[[ -d $work/data ]] || mmnmt prepare --monolingual "$text" --out "$work/data"
mmnmt train unsupervised-pretraining --data "$work/data" --out "$work/pretrained" "$@"
mmnmt train visual-captioner "${shared_flags[@]}" --out "$work/captioner" "$@"
[[ -d $work/captions ]] || mmnmt visual captions "$work/captioner" --features "$features" --out "$work/captions"
mmnmt train visual-pivoting "${shared_flags[@]}" --captions "$work/captions" --out "$work/run" "$@"
[[ -d $work/report ]] || mmnmt evaluate "$work/run" "$tests" --out "$work/report"
[[ -d $work/report-images ]] ||
  mmnmt evaluate "$work/run" "$tests" --features "$features" --baseline "$work/report" --out "$work/report-images"
