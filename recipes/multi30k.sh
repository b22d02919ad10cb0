#!/usr/bin/env bash
# English and German of Multi30k, split so that no image has a caption in both, followed by visual.sh:
#   multi30k.sh WORK MULTI30K FLICKR30K [fairseq flags]
# MULTI30K is a clone of github.com/multi30k/dataset, or holds {train,valid,test}.{en,de} and images/SPLIT.txt.
# FLICKR30K is the image directory. To use your own features, create WORK/features first.
set -euo pipefail
work=${1:?expected a working directory} corpus=${2:?expected the Multi30k directory}
images=${3:?expected the image directory}
shift 3

print_lines() {  # SPLIT LANGUAGE|images: print the split's sentences, or its image names
  local task=$corpus/data/task1 official=${1/valid/val}
  official=${official/test/test_2016_flickr}
  if [[ -d $task && $2 == images ]]; then cat "$task/image_splits/$official.txt"
  elif [[ -d $task ]]; then gzip -dc "$task/raw/$official.$2.gz"
  elif [[ $2 == images ]]; then cat "$corpus/images/$1.txt"
  else cat "$corpus/$1.$2"
  fi
}

if [[ ! -d $work/corpus ]]; then
  temporary=$work/.corpus.partial
  mkdir -p "$temporary/text" "$temporary/tests"
  for split in train valid; do
    print_lines $split en | awk 'NR % 2' > "$temporary/text/$split.en"
    print_lines $split images | awk 'NR % 2' > "$temporary/text/$split.en.images"
    print_lines $split de | awk '!(NR % 2)' > "$temporary/text/$split.de"
    print_lines $split images | awk '!(NR % 2)' > "$temporary/text/$split.de.images"
  done
  for suffix in en de images; do print_lines test $suffix > "$temporary/tests/test.$suffix"; done
  mv "$temporary" "$work/corpus"
fi
[[ -d $work/features ]] ||
  mmnmt visual features "$images" --model facebook/detr-resnet-50 --names "$work"/corpus/*/*.images --out "$work/features"
exec "$(dirname "$0")/visual.sh" "$work" "$work/corpus/text" "$work/features" "$work/corpus/tests" "$@"
