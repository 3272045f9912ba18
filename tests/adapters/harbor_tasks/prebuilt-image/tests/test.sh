#!/bin/bash
check() {
    [ "$PWD" = /srv/job ] &&
        dpkg -s greeting &&
        ! dpkg -s greeter
}
if check; then reward=1; else reward=0; fi
echo $reward >/logs/verifier/reward.txt
