#!/bin/sh
# Prints the extra that fits this machine's first GPU, cuda12 or cuda13, or nothing if it has none.
# CUDA 13 needs driver 580 and compute capability 7.5.

nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null |
    LC_ALL=C awk -F ', *' 'NR == 1 && /^[0-9]/ { print (($1 + 0 >= 580 && $2 + 0 >= 7.5) ? "cuda13" : "cuda12") }'
