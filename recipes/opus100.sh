#!/usr/bin/env bash
# OPUS-100, many-to-many, from download to report:
#   opus100.sh WORK opus100-6|opus100-12|opus100-24 [fairseq flags]
# A second invocation skips the completed steps and resumes training.
set -euo pipefail
work=${1:?expected a working directory} recipe=${2:?expected a recipe, such as opus100-6}
shift 2
output=$work/$(basename "$recipe" .yaml)

[[ -d $work/corpus ]] || mmnmt download opus100 --out "$work/corpus"
[[ -d $work/data-opus100 ]] || mmnmt prepare "$work/corpus" --recipe opus100 --out "$work/data-opus100"
mmnmt train "$recipe" --data "$work/data-opus100" --out "$output/run" "$@"
[[ -d $output/model ]] || mmnmt export "$output/run" --average 5 --out "$output/model"
[[ -d $output/report ]] || mmnmt evaluate "$output/model" "$work/corpus" --pivot en --out "$output/report"
