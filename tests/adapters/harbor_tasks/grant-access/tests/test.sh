#!/bin/bash
check() {
    [ "$(id -un)" = alice ] &&
        id -Gn | grep -w privileged &&
        [ "$(stat -c "%G %a" /usr/lib/privileged/helper)" = "privileged 2755" ]
}
if check; then reward=1; else reward=0; fi
echo $reward >/logs/verifier/reward.txt
