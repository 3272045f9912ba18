#!/usr/bin/env bash
# Inside the virtual machine: prepare one set-up and run its tests. The arguments go to pytest.
#
# Usage: set_up.sh NAME ARGUMENT...
set -euo pipefail

name=$1
shift

# Run a command as a user, in the system's slice and with only the variables that a login would give.
as() {
    local user=$1
    shift
    runuser -u "$user" -- env -i HOME="$(getent passwd "$user" | cut -d: -f6)" USER="$user" LANG=C.UTF-8 \
        TMPDIR=/var/tmp REQUIRE_ENGINES=1 \
        PATH=/usr/local/bin:/usr/bin:/usr/sbin:/usr/share/docker.io/contrib "${variables[@]}" "$@"
}

log_in() {
    loginctl enable-linger tester
    systemctl start user@1000.service
    variables+=(XDG_RUNTIME_DIR=/run/user/1000)
}

load_images() {
    as "$1" docker load --quiet </dev/vdc
}

any_of() {
    sed 's/#.*//' | xargs | sed 's/ / or /g'
}

variables=()
user=tester
cases=$(any_of <scripts/vm/cases.txt)
root_cases="test_root_ or test_user_"
# These install Python packages, install with apt, and build a Dockerfile.
environments="test_packages_work_as or test_root_installs_packages or test_several_stages"
other_providers=()
files=(tests/conformance/test_providers.py tests/sandboxes/environments/packages/test_packages_in_sandboxes.py
    tests/sandboxes/session/test_users.py tests/sandboxes/images/test_builds.py)

case $name in
    local-user | local-arm64 | local-no-cgroup | local-root)
        # Without these, a fork server that the system refuses would go unnoticed.
        files+=(tests/sandboxes/providers/local/test_{fork_server,warm_python}.py)
        environments+=" or test_a_fork_looks or test_forks_share_no or test_the_template_and or is_confined_and"
        [[ $name != local-user ]] || environments+=" or behaves_as_a_new"
        ;;&
    local-user | local-arm64)
        provider=local
        log_in
        ;;
    local-no-cgroup) provider=local user=service ;;
    local-root)
        provider=local user=root cases+=" or $root_cases"
        load_images root
        ;;
    local-image | docker | gvisor)
        provider=$name cases+=" or $root_cases"
        usermod --append --groups docker tester
        log_in
        load_images root
        ;;&
    local-image)
        # A named sandbox's case has a cache of its own, and unpacking the image again takes minutes.
        cases="($cases) and not test_named_"
        other_providers=(--provider local --provider docker) environments="($environments) and local"
        ;;
    rootless-docker)
        provider=docker cases+=" or $root_cases"
        log_in
        variables+=(DOCKER_HOST=unix:///run/user/1000/docker.sock)
        as tester systemd-run --user --quiet --unit docker --setenv PATH --service-type notify \
            --property Delegate=yes --property NotifyAccess=all dockerd-rootless.sh
        load_images tester
        ;;
    rootless-podman)
        provider=podman cases+=" or $root_cases"
        log_in
        variables+=(DOCKER_HOST=unix:///run/user/1000/podman/podman.sock)
        as tester systemctl --user start podman.socket
        load_images tester
        ;;
    systemd-unit)
        provider=local user=root files=(tests/platforms/test_systemd_unit.py) environments=test_
        ;;
    restricted)
        provider=local files=(tests/platforms/test_restricted_namespaces.py) environments=test_
        log_in
        ;;
esac

chown -R "$user" .
as "$user" /opt/venv/bin/python -m pytest -p no:cacheprovider --color no --provider "$provider" "${other_providers[@]}" \
    -k "TestConformance and $provider and ($cases) or $environments" "${files[@]}" "$@" </dev/null
