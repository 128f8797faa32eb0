# Two proxies behind one load balancer, in front of vLLM.
# TOOLCALL_PROXY_API_KEY=... docker compose -f docker/compose.vllm.yaml up
services:
  vllm:
    image: vllm/vllm-openai:v0.35.0
    command: ["${MODEL:-Qwen/Qwen3-4B}", --enable-tokenizer-info-endpoint, --enable-prompt-tokens-details]
    environment: [HF_TOKEN]
    volumes: ["hub:/root/.cache/huggingface"]
    ipc: host
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health')"]
      interval: 15s
      start_period: 30m
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
  proxy:
    build: {context: .., target: cpu}
    environment:
      TOOLCALL_PROXY_UPSTREAM: http://vllm:8000
      TOOLCALL_PROXY_API_KEY: ${TOOLCALL_PROXY_API_KEY:?both proxies need the same key}
    depends_on:
      vllm: {condition: service_healthy}
    stop_grace_period: 30s
    deploy: {replicas: 2}
  balancer:
    image: nginx:1.28
    ports: ["8080:8080"]
    volumes: ["./nginx.conf:/etc/nginx/conf.d/default.conf:ro"]
    depends_on:
      proxy: {condition: service_healthy}

volumes:
  hub:
