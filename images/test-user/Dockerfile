# sandyard-test-user: runs as its own non-root user, who owns /app.
ARG BASE=sandyard-python
FROM ${BASE}

RUN echo "app:x:1234:1234::/home/app:/bin/bash" >>/etc/passwd \
    && echo "app:x:1234:" >>/etc/group \
    && install -d -o app -g app /home/app /app

USER app
