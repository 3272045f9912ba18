# sandyard-python: Python with pip and venv, bash, and the usual process tools.
# BASE is any image of the Debian family that has python3.
ARG BASE=python:3.12-slim
FROM ${BASE}

# A base that already has everything is left alone, so that it builds with no network.
RUN packages="bash ca-certificates procps util-linux"; \
    dpkg -s $packages >/dev/null 2>&1 || { \
        apt-get update && apt-get install -y --no-install-recommends $packages && rm -rf /var/lib/apt/lists/*; \
    }

# The marker makes pip refuse to install outside a venv, which protects nothing in a throwaway sandbox.
RUN rm -f /usr/lib/python3*/EXTERNALLY-MANAGED \
    && { command -v python || ln -s "$(command -v python3)" /usr/local/bin/python; } \
    && python -c "import ensurepip, pip, ssl, venv"

CMD ["bash"]
