#!/bin/sh
# Gets a Chromium for the browser tests. Usage: install_browser.sh PYTHON
set -eu

if command -v chromium >/dev/null; then
    exit 0
elif [ "$(id -u)" = 0 ] && grep -qs '^ID=debian' /etc/os-release; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq chromium fonts-dejavu-core
else
    # Playwright's own build needs no administrator.
    "$1" -m playwright install chromium
fi
