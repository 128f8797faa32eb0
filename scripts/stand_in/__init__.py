"""Stand-in GPUs for a machine that has none: llama.cpp's RPC back end on loopback.

Each is a process that computes on the CPU and refuses an allocation beyond its size. It shows nothing
about speed, kernels, pinning or the driver's memory. The RPC server has no authentication, so use it
only on a machine whose other users you trust. `python -m scripts.stand_in --mib 8192,4096 COMMAND` runs
any command on two of them.
"""
