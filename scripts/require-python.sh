#!/bin/sh
# Usage: require-python.sh PYTHON
# Fails with the way out unless that interpreter is new enough.

if ! "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
    found=$("$1" --version 2>&1) || found="not there"
    echo "teletensor needs Python 3.11 or later, but $1 is $found." >&2
    echo "Name another, as in: make demo PYTHON=python3.12" >&2
    exit 1
fi
