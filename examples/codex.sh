#!/bin/sh
# Starts Codex on the model of a running server. The arguments are passed on to `codex`.
# usage: [URL=http://127.0.0.1:8000] [API_KEY=KEY] examples/codex.sh [ARGUMENT...]
set -eu
URL=${URL:-http://127.0.0.1:8000}
export API_KEY="${API_KEY:-none}"

models=$(curl --silent --show-error --fail --header "Authorization: Bearer $API_KEY" "$URL/v1/models")
model_field() {
  printf %s "$models" | python3 -c "import json, sys; print(json.load(sys.stdin)['data'][0]['$1'])"
}
model=$(model_field id)
context=$(model_field max_model_len)

exec codex \
  --config "model=$model" \
  --config "model_context_window=$context" \
  --config model_provider=tokenmill \
  --config model_providers.tokenmill.name=tokenmill \
  --config "model_providers.tokenmill.base_url=$URL/v1" \
  --config model_providers.tokenmill.env_key=API_KEY \
  --config web_search=disabled \
  --config analytics.enabled=false \
  "$@"
