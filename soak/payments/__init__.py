"""Payments go from an outbox into PostgreSQL while everything on their way is killed.

`bank` is the application, `chaos` kills its processes, `audit` judges what is in the database
afterwards, and `run` joins them.
"""
