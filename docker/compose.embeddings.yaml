# A chat model and an embedding model behind one port.
# docker compose -f docker/compose.embeddings.yaml up
services:
  proxy:
    build: {context: .., target: cpu}
    command:
      - serve
      - ${CHAT_MODEL:-Qwen/Qwen3-4B-GGUF:Q4_K_M}
      # This must be a GGUF file or a repository of them, since embedding models are not converted.
      - ${EMBEDDING_MODEL:-nomic-ai/nomic-embed-text-v1.5-GGUF:Q8_0}
    ports: ["8080:8080"]
    environment: # Each is passed on if it is set. Without a key, the log shows a new one.
      - TOOLCALL_PROXY_API_KEY
      - TOOLCALL_PROXY_IDLE_UNLOAD
      - HF_TOKEN
    volumes: ["data:/data"]
    stop_grace_period: 1m
    restart: unless-stopped

volumes:
  data:
