#!/usr/bin/env bash
# Starts a prefill server, a decode server and the proxy on this machine. Ctrl+C stops all three.
# If the prefill server is lost, the decode server computes the prompts itself, so the other two go on.
#
#   examples/disaggregated.sh [MODEL [FLAGS FOR BOTH SERVERS...]]
#
# PORT (8000) is the proxy's, and the next three are taken too. CONNECTOR=MooncakeConnector uses Mooncake.
set -euo pipefail
model=${1:-HuggingFaceTB/SmolLM2-135M-Instruct}
port=${PORT:-8000}
trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT
trap 'exit 0' INT TERM

gpus=$(nvidia-smi --list-gpus 2>/dev/null | wc -l || true)
IFS=, read -ra devices <<<"${CUDA_VISIBLE_DEVICES:-$(seq -s, 0 $((gpus - 1)))}"
roles=(kv_producer kv_consumer)
for index in 0 1; do
  transfer="{\"kv_connector\": \"${CONNECTOR:-TcpConnector}\", \"kv_role\": \"${roles[index]}\", \"kv_port\": $((port + 3)),
    \"kv_connector_extra_config\": {\"mooncake_protocol\": \"tcp\"}}"
  CUDA_VISIBLE_DEVICES=${devices[index]:-${devices[0]:-}} VLLM_HOST_IP=127.0.0.1 \
    tokenmill serve "$model" --host 127.0.0.1 --port $((port + 1 + index)) --kv-transfer-config "$transfer" \
    --gpu-memory-utilization "$( ((${#devices[@]} > 1)) && echo 0.9 || echo 0.45)" --disable-uvicorn-access-log "${@:2}" &
done
decode=$!
tokenmill proxy --host 127.0.0.1 --port "$port" \
  --prefill "http://127.0.0.1:$((port + 1))" --decode "http://127.0.0.1:$((port + 2))" &
proxy=$!

for each in $((port + 1)) $((port + 2)) "$port"; do
  until curl --silent --fail --noproxy '*' "http://127.0.0.1:$each/health" >/dev/null; do
    (($(jobs -pr | wc -l) == 3)) || exit 1
    sleep 0.5
  done
done
sleep 1  # the proxy checks its servers once a second
echo "Ready. Try: curl 127.0.0.1:$port/v1/completions -d '{\"prompt\": \"The capital of France is\"}'"
while kill -0 "$decode" 2>/dev/null && kill -0 "$proxy" 2>/dev/null; do
  sleep 0.5
done
exit 1
