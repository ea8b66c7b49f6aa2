#!/bin/sh
# Usage: get-programs.sh PREFIX PROGRAM...
# Installs from conda-forge into PREFIX/bin those programs that are not on PATH.
set -eu

prefix=$1
shift
wanted=
complete=yes
for program; do
    if ! command -v "$program" >/dev/null; then
        wanted="$wanted $program"
        [ -x "$prefix/bin/$program" ] || complete=no
    fi
done
[ $complete = no ] || exit 0

if ! command -v micromamba >/dev/null; then
    echo "The tests need these on PATH:$wanted. Install them, or install micromamba and they will be fetched." >&2
    exit 1
fi
mkdir -p "$(dirname "$prefix")"
# shellcheck disable=SC2086 # a word for each program
micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge $wanted
