#!/usr/bin/env bash
# The bilingual baseline, with its own vocabulary, from download to report:
#   bilingual.sh WORK de-en [fairseq flags]
# Put your corpus, or a link to it, at WORK/corpus. Otherwise OPUS-100 is downloaded.
# A second invocation skips the completed steps and resumes training.
set -euo pipefail
work=${1:?expected a working directory} direction=${2:?expected a direction, such as de-en}
shift 2
output=$work/bilingual-$direction

[[ -d $work/corpus ]] || mmnmt download opus100 --out "$work/corpus"
[[ -d $output/data ]] || mmnmt prepare "$work/corpus" --recipe bilingual --pairs "$direction" --out "$output/data"
mmnmt train bilingual --data "$output/data" --directions "$direction" --out "$output/run" "$@"
[[ -d $output/model ]] || mmnmt export "$output/run" --out "$output/model"
[[ -d $output/report ]] || mmnmt evaluate "$output/model" "$work/corpus" --directions "$direction" --out "$output/report"
