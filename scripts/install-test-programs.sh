#!/usr/bin/env bash
# Installs the Debian packages that the tests of several machines need. Without them, or without root, those tests skip.
set -euo pipefail
if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
  echo "Not root, or no apt-get: nothing is installed, and the tests of several machines will skip."
  exit 0
fi
missing=()
for pair in ip:iproute2 slurmctld:slurm-wlm vde_switch:vde-switch wirefilter:vde-wirefilter; do
  PATH=$PATH:/usr/sbin command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}")
done
[ ${#missing[@]} != 0 ] || exit 0
# Debian starts a daemon when it is installed, unless this file forbids it. The tests start their own, in namespaces.
policy=/usr/sbin/policy-rc.d
if [ ! -e $policy ]; then
  trap 'rm -f $policy' EXIT
  printf '#!/bin/sh\nexit 101\n' >$policy
  chmod +x $policy
fi
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends -o DPkg::Lock::Timeout=300 "${missing[@]}" >/dev/null
