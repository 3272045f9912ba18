# sandyard-test-busybox: no Python, no bash and no GNU tools.
ARG BASE=busybox:musl
FROM ${BASE}

# Debian's package is the bare binary: no applet links, no accounts and no /tmp.
SHELL ["busybox", "sh", "-c"]
RUN if [ ! -e /bin/sh ]; then \
        busybox mkdir -p /bin /root /tmp && busybox --install -s /bin && chmod 1777 /tmp \
        && echo "root:x:0:0:root:/root:/bin/sh" >/etc/passwd && echo "root:x:0:" >/etc/group; \
    fi
SHELL ["/bin/sh", "-c"]

CMD ["sh"]
