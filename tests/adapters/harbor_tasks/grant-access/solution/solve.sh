#!/bin/bash
set -eu
rm -f /etc/apt/sources.list.d/*
echo "deb [trusted=yes] $APT_REPOSITORY ./" >/etc/apt/sources.list
apt-get update
apt-get install -y privileged
usermod --append --groups privileged alice
