services:
  postgres:
    image: sandyard-test-postgres
    network_mode: bridge
    ports:
      - "127.0.0.1::5432"
