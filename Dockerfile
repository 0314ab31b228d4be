# docker build -t tokenmill .
# docker run --gpus all -p 8000:8000 --stop-timeout 40 -v models:/home/tokenmill/.cache/huggingface \
#   tokenmill --model Qwen/Qwen3-0.6B
# With several GPUs, add --shm-size 2g for NCCL.

# No CUDA base: torch's wheels bring the libraries, and the NVIDIA container runtime brings the driver.
FROM python:3.11-slim-bookworm

# Triton compiles its launchers at run time. Python's headers come with the base.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir uv==0.13.15

ENV VIRTUAL_ENV=/opt/tokenmill
WORKDIR /src

# The dependencies take gigabytes, so they get a layer that outlives changes to the source.
# Bytecode is compiled now, since the server's user cannot write it.
COPY pyproject.toml uv.lock ./
RUN uv venv "$VIRTUAL_ENV" \
    && uv export --quiet --frozen --no-dev --extra otel --no-emit-project --output-file requirements.txt \
    && uv pip install --no-cache --no-config --compile-bytecode --require-hashes --requirement requirements.txt
COPY README.md LICENSE ./
COPY src src
RUN uv pip install --no-cache --compile-bytecode --no-deps . && uv pip check
# `import vllm`, `python3 -m vllm...` and the `vllm` command mean tokenmill here, so vLLM's manifests keep their commands.
RUN "$VIRTUAL_ENV/bin/python" -m tokenmill.cli.alias

# A new volume takes the owner of the folder that it covers.
RUN useradd --create-home --uid 1000 --user-group tokenmill \
    && install -d -o tokenmill -g tokenmill /home/tokenmill/.cache /home/tokenmill/.cache/huggingface
USER 1000:1000
WORKDIR /home/tokenmill

# The locked torch is built for CUDA 13. Some clusters, such as GKE, mount the driver under /usr/local/nvidia.
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    NVIDIA_REQUIRE_CUDA="cuda>=13.0" \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    PATH=$VIRTUAL_ENV/bin:$PATH:/usr/local/nvidia/bin \
    HF_HOME=/home/tokenmill/.cache/huggingface \
    PYTHONUNBUFFERED=1

VOLUME /home/tokenmill/.cache/huggingface
EXPOSE 8000
ENTRYPOINT ["tokenmill", "serve"]
