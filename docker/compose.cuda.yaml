# docker compose -f docker/compose.cuda.yaml up
services:
  proxy:
    build: {context: .., target: cuda, args: {TARGETSTAGE: cuda}}
    ports: ["8080:8080"]
    environment: # Each is passed on if it is set. Without a key, the log shows a new one.
      - TOOLCALL_PROXY_MODEL
      - TOOLCALL_PROXY_API_KEY
      - HF_TOKEN
    volumes: ["data:/data"]
    stop_grace_period: 1m
    restart: unless-stopped
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  data:
