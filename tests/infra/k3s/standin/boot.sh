#!/bin/sh
# Boots the host in the folder $1 with the sshd $2. It runs in namespaces of its own, and hides this machine's system.
set -eu
for folder in etc var run sys usr/local/bin usr/local/sbin; do mount --bind "$1/$folder" "/$folder"; done
mount --bind "$1/cpuinfo" /proc/cpuinfo
mount --bind "$1/meminfo" /proc/meminfo
# What lets the stand-in for sudo become root exists only in this namespace.
mount -t tmpfs -o mode=755 sudo /run/sudo
install -m 4755 /usr/bin/setpriv /run/sudo/setpriv
exec "$2" -D -e -f /etc/sshd_config
