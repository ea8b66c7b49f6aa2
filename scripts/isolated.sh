#!/bin/sh
# Runs a command in a network namespace that has only loopback. Ray, Dask and PyTorch RPC listen on every interface,
# and run code for anyone who connects.
set -eu
[ "$(id -u)" = 0 ] || as_root=--map-root-user
exec unshare --net ${as_root:-} sh -c 'ip link set lo up && exec "$@"' sh "$@"
