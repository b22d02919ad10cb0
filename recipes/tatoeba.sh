#!/usr/bin/env bash
# 125 languages on a CPU, from text to report; docs/results.md describes the corpus and has the scores:
#   tatoeba.sh WORK TATOEBA [fairseq flags]
# A second invocation skips the completed steps and resumes training.
set -euo pipefail
work=${1:?expected a working directory} corpus=${2:?expected the directory that contains supervised and zero_shot}
shift 2
texts=("$corpus/supervised" "$corpus/zero_shot")

[[ -d $work/data ]] || mmnmt prepare "${texts[@]}" --recipe small --out "$work/data"
mmnmt train tatoeba --data "$work/data" --out "$work/supervised" "$@"
[[ -d $work/supervised/report ]] ||
  mmnmt evaluate "$work/supervised" "${texts[@]}" --pivot en --out "$work/supervised/report"
mmnmt train tatoeba-zero-shot --data "$work/data" --out "$work/zero-shot" \
  --finetune-from-model "$work/supervised/checkpoint_best.pt" "$@"
[[ -d $work/zero-shot/report ]] ||
  mmnmt evaluate "$work/zero-shot" "${texts[@]}" --pivot en --baseline "$work/supervised/report" \
    --out "$work/zero-shot/report"
