#!/bin/bash
check() {
    dpkg -s greeter &&
        [ "$(cat /app/greeting.txt)" = "hello from a package" ]
}
if check; then reward=1; else reward=0; fi
echo $reward >/logs/verifier/reward.txt
