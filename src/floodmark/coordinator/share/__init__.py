"""Share groups (KIP-932) at a partition's leader: sessions, locks and dead letters."""
