#!/bin/bash
set -eu
rm -f /etc/apt/sources.list.d/*
echo "deb [trusted=yes] $APT_REPOSITORY ./" >/etc/apt/sources.list
apt-get update
xargs apt-get install -y <names.txt
