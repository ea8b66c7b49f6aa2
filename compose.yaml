# docker compose up                    the CPU server
# docker compose up gpu                the GPU server alone
# docker compose --profile gpu up      both
#
# The server has no authentication, so its ports are published on 127.0.0.1 only.

name: teletensor

x-server: &server
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # For server: paths. Both servers share it.
  command: ["--data-dir", "/app/data"]
  volumes: ["data:/app/data"]
  # Passed on from the shell or from .env, where they are set.
  environment:
    - TELETENSOR_MEMORY_LIMIT
    - TELETENSOR_THREADS
    - TELETENSOR_LEASE_SECONDS
    - TELETENSOR_KEEP_SECONDS

volumes:
  data:

services:
  cpu:
    <<: *server
    build:
      context: .
      target: cpu
    ports:
      - "127.0.0.1:${CPU_HTTP_PORT:-8000}:8000"
      - "127.0.0.1:${CPU_GRPC_PORT:-50051}:50051"

  gpu:
    <<: *server
    profiles: [gpu]
    build:
      context: .
      target: cuda
      args:
        CUDA_MAJOR: ${CUDA_MAJOR:-12}
    ports:
      - "127.0.0.1:${GPU_HTTP_PORT:-8001}:8000"
      - "127.0.0.1:${GPU_GRPC_PORT:-50052}:50051"
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
