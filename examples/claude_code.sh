#!/bin/sh
# Starts Claude Code on the model of a running server. The arguments are passed on to `claude`.
# usage: [URL=http://127.0.0.1:8000] [API_KEY=KEY] examples/claude_code.sh [ARGUMENT...]
set -eu
URL=${URL:-http://127.0.0.1:8000}
export API_KEY="${API_KEY:-none}"

models=$(curl --silent --show-error --fail --header "Authorization: Bearer $API_KEY" "$URL/v1/models")
model_field() {
  printf %s "$models" | python3 -c "import json, sys; print(json.load(sys.stdin)['data'][0]['$1'])"
}
model=$(model_field id)
context=$(model_field max_model_len)

export ANTHROPIC_BASE_URL="$URL"
export ANTHROPIC_AUTH_TOKEN="$API_KEY"
unset ANTHROPIC_API_KEY
export ANTHROPIC_MODEL="$model"
export ANTHROPIC_DEFAULT_OPUS_MODEL="$model"
export ANTHROPIC_DEFAULT_SONNET_MODEL="$model"
export ANTHROPIC_DEFAULT_HAIKU_MODEL="$model"
# Claude Code does not know this model's size, and needs it to compact the history in time.
export CLAUDE_CODE_MAX_CONTEXT_TOKENS="$context"
export CLAUDE_CODE_MAX_OUTPUT_TOKENS=$((context / 8))
export CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1
# WebSearch runs on Anthropic's servers.
exec claude --disallowed-tools=WebSearch "$@"
