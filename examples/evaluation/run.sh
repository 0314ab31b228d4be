#!/usr/bin/env bash
# Scores a model on the two tasks in this folder with lm-eval: pip install 'lm-eval[api]'
# Run it from the repository's root, where the tasks look for their questions.
#
#   examples/evaluation/run.sh MODEL [FLAGS FOR LM-EVAL...]                            loads the model
#   URL=http://127.0.0.1:8000 examples/evaluation/run.sh MODEL [FLAGS FOR LM-EVAL...]  asks a running server
#
# MODEL may be followed by more of lm-eval's model arguments, as in MODEL,dtype=float32.
set -euo pipefail
model=${1:-HuggingFaceTB/SmolLM2-135M-Instruct}
flags=(--tasks examples/evaluation/quiz.yaml,examples/evaluation/quiz_written.yaml "${@:2}")

if [[ ${URL:-} ]]; then
  python -m lm_eval --model local-completions --model_args "model=$model,base_url=$URL/v1/completions" "${flags[@]}"
else
  tokenmill run -m lm_eval --model vllm --model_args "pretrained=$model" --batch_size auto "${flags[@]}"
fi
