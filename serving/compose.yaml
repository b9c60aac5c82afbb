# The math verifier, and a judge in vLLM on two GPUs. Not yet run. From a checkout:
#   REWARDHUB_TOKEN=... docker compose -f serving/compose.yaml up
name: rewardhub

services:
  rewardhub:
    image: rewardhub
    build:
      context: ..
      dockerfile: serving/Dockerfile
    command:
      - serve
      - --host=0.0.0.0
      - --judge-url=http://judge:8000/v1
      - --judge-model=${JUDGE_MODEL:-Qwen/Qwen3-32B}
      - --set=scorers.judge.concurrency=128
      - --set=scorers.judge.timeout=1200
    environment:
      REWARDHUB_TOKEN: ${REWARDHUB_TOKEN:?set REWARDHUB_TOKEN, for the server and its clients}
    ports:
      - ${REWARDHUB_BIND:-127.0.0.1}:50051:50051
    stop_grace_period: 40s  # more than limits.drain_seconds
    restart: unless-stopped
    depends_on:
      judge:
        condition: service_healthy

  judge:
    image: vllm/vllm-openai:${VLLM_VERSION:-latest}
    command:
      - ${JUDGE_MODEL:-Qwen/Qwen3-32B}
      - --tensor-parallel-size=${JUDGE_GPUS:-2}
      - --reasoning-parser=qwen3
    ipc: host  # its processes talk through shared memory
    volumes:
      - models:/root/.cache/huggingface
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: ${JUDGE_GPUS:-2}
              capabilities: [gpu]
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
      interval: 15s
      start_period: 60m  # the first start downloads the model
    restart: unless-stopped

volumes:
  models:
