# Added to worker.compose.yml, this moves the worker to one NVIDIA GPU.
services:
  worker:
    image: ef21:cuda
    build:
      args: [DEVICE=cuda]
    command: [--wait, "${EF21_WAIT:-3600}", --device, cuda]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
