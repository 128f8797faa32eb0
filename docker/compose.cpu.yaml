# docker compose -f docker/compose.cpu.yaml up
services:
  proxy:
    build: {context: .., target: cpu}
    ports: ["8080:8080"]
    environment: # Each is passed on if it is set. Without a key, the log shows a new one.
      - TOOLCALL_PROXY_MODEL
      - TOOLCALL_PROXY_API_KEY
      - HF_TOKEN
    volumes: ["data:/data"]
    stop_grace_period: 1m
    restart: unless-stopped

volumes:
  data:
