#!/usr/bin/env bash
# The 400M, deep and wide models, from download to report:
#   massive.sh WORK massive-400m|massive-deep|massive-wide [fairseq flags]
# They are sized for billions of pairs: put your corpus, or a link to it, at WORK/corpus. Otherwise OPUS-100 is
# downloaded.
# A second invocation skips the completed steps and resumes training.
set -euo pipefail
work=${1:?expected a working directory} recipe=${2:?expected a recipe, such as massive-400m}
shift 2
output=$work/$(basename "$recipe" .yaml)

[[ -d $work/corpus ]] || mmnmt download opus100 --out "$work/corpus"
[[ -d $work/data-massive ]] || mmnmt prepare "$work/corpus" --recipe massive --out "$work/data-massive"
mmnmt train "$recipe" --data "$work/data-massive" --out "$output/run" "$@"
[[ -d $output/model ]] || mmnmt export "$output/run" --out "$output/model"
[[ -d $output/report ]] || mmnmt evaluate "$output/model" "$work/corpus" --out "$output/report"
