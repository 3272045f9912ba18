# The image of `sandyard serve`. See docs/reference/deploying.md.
#
# The build's context is a folder that has Sandyard's wheel:
#
#     make dist && docker build --file deploy/Dockerfile --tag sandyard-server dist
#
# BASE is any image of the Debian family that has Python 3.11 or later, with venv.
ARG BASE=python:3.12-slim

FROM ${BASE} AS installed
# To build without a package index, put the dependencies' wheels in the context too, and set this to 1.
ARG PIP_NO_INDEX=0
COPY *.whl /wheels/
RUN set -- /wheels/sandyard-*.whl \
    && { [ $# = 1 ] || { echo "The context must have only one wheel of Sandyard, and has: $*" >&2; exit 1; }; } \
    && python3 -m venv /opt/sandyard \
    && /opt/sandyard/bin/pip install --no-cache-dir --find-links /wheels "$1[kubernetes,server]"

FROM ${BASE}
# Sandboxes of the `local` provider have this image's programs. Skip the installation if the base has all the packages.
RUN packages="bash bubblewrap ca-certificates git libstdc++6 procps"; \
    dpkg -s $packages >/dev/null 2>&1 || { \
        apt-get update && apt-get install -y --no-install-recommends $packages && rm -rf /var/lib/apt/lists/*; \
    }
RUN groupadd --gid 7600 sandyard \
    && useradd --uid 7600 --gid 7600 --home-dir /var/lib/sandyard --shell /usr/sbin/nologin sandyard \
    && install --directory --owner sandyard --group sandyard --mode 700 /var/lib/sandyard \
    && install --directory /etc/sandyard \
    && ln -s /opt/sandyard/bin/sandyard /usr/local/bin/sandyard
COPY --from=installed /opt/sandyard /opt/sandyard

# The state is in a subfolder, because the top of a Kubernetes volume belongs to root.
ENV HOME=/var/lib/sandyard SANDYARD_HOME=/var/lib/sandyard/state
VOLUME /var/lib/sandyard
# Sandyard reads sandyard.toml and .env from here, if they are mounted.
WORKDIR /etc/sandyard
USER 7600:7600
EXPOSE 7600

# The certificate is not verified, because it does not name the loopback address.
HEALTHCHECK --interval=15s --timeout=10s --start-period=60s \
    CMD ["python3", "-Ic", "import http.client as h, ssl\ndef ok(c): c.request('GET', '/health'); assert c.getresponse().status == 200\ntry: ok(h.HTTPConnection('127.0.0.1', 7600))\nexcept (OSError, h.HTTPException): ok(h.HTTPSConnection('127.0.0.1', 7600, context=ssl._create_unverified_context()))"]

ENTRYPOINT ["sandyard"]
# This is refused until you add --tls-cert and --tls-key, or --behind-tls-proxy.
CMD ["serve", "--host", "0.0.0.0"]
