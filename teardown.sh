#!/bin/sh
# Removes the platform and keeps the adapters. See: ./teardown.sh --help
cd "$(dirname "$0")" && exec .venv/bin/python -m infra teardown "$@"
