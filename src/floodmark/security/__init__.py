"""TLS and SASL as far as brokers, commands and the client library all need them."""
