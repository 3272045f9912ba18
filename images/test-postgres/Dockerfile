# sandyard-test-postgres: a throw-away PostgreSQL for the user tester, whose password is correct-horse.
ARG BASE=postgres:15
FROM ${BASE}

# Debian's packages are only unpacked, so there are no accounts and no /tmp.
RUN echo "tester:x:4321:4321::/tmp:/bin/sh" >>/etc/passwd && install -d -m 1777 /tmp
USER 4321:4321

RUN echo "correct-horse" >/tmp/password \
    && /usr/lib/postgresql/*/bin/initdb --pgdata /tmp/data --username tester --pwfile /tmp/password \
        --auth scram-sha-256 --encoding UTF8 --no-locale --no-sync \
    && echo "host all all all scram-sha-256" >>/tmp/data/pg_hba.conf

EXPOSE 5432
STOPSIGNAL SIGQUIT
ENTRYPOINT ["/bin/sh", "-c", "exec /usr/lib/postgresql/*/bin/postgres -D /tmp/data -h '*' -k /tmp -F -c jit=off"]
